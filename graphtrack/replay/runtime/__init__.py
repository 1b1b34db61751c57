"""What a replay runs on: the CUDA and host engines, pools, and their locks."""
