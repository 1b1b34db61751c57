"""The folder that `graphtrack run` puts on its workers' `PYTHONPATH`. It must hold no module but `sitecustomize`."""
