"""Which functions a replay may leave out. One of the standard library that is not listed here is an obstacle.

A pure function's result follows from its arguments, and it changes nothing but them. A module is spelled without the
underscore of its C half, and an entry for a function goes before that for its class, and that before its module's.
"""

import enum
import functools
import sys
import types
from typing import Any


class Purity(enum.Enum):
    __hash__ = object.__hash__

    PURE = enum.auto()
    FORWARDS = enum.auto()  # as pure as what it calls, which is judged as if its caller had called that
    READS = enum.auto()  # it asks the process for a value, which gets a guard
    STATEFUL = enum.auto()  # pure, unless it is a method of an object from before the call, whose state is in C
    HARMLESS = enum.auto()  # it changes no result, but a split call runs it for real
    EXTENSION = enum.auto()  # compiled code of a third party, which is taken to launch kernels
    EFFECT = enum.auto()


_LOG_CALLS = [
    f"logging.{owner}{name}"
    for owner in ("", "Logger.", "LoggerAdapter.")
    for name in ("debug", "info", "warning", "error", "exception", "critical", "log")
]
_ENTRIES = {
    Purity.PURE: """
        abc annotationlib argparse array ast base64 binascii bisect builtins calendar cmath codecs collections
        colorsys contextvars copyreg ctypes dataclasses datetime decimal difflib dis encodings enum fnmatch fractions
        functools graphlib heapq importlib frozen_importlib frozen_importlib_external inspect itertools keyword
        linecache math numbers opcode operator platform pydecimal re reprlib sre stat
        string struct sysconfig textwrap tokenize types typing unicodedata urllib.parse weakref weakrefset
        logging.getLevelName logging.Logger.getChild logging.LoggerAdapter.process
        logging.LoggerAdapter.__init__
        os.cpu_count posix.cpu_count posix.fspath posix._path_normpath posix._path_splitroot_ex os._fscodec
        os._createenviron signal.raise_signal
        sys._getframe sys._getframemodulename sys.audit sys.getdefaultencoding
        sys.getfilesystemencoding sys.getprofile sys.getrefcount sys.getsizeof sys.gettrace sys.intern sys.is_finalizing
        thread.allocate_lock threading.RLock threading.current_thread
        warnings.catch_warnings warnings.simplefilter warnings.filterwarnings warnings.deprecated
        torch.cuda.memory.empty_cache torch.accelerator.memory.empty_cache
    """,
    Purity.FORWARDS: f"""
        collections.abc contextlib copy genericpath json pathlib pickle posixpath pprint statistics
        functools.singledispatch functools.singledispatchmethod
        os.getenv os.getenvb logging.LoggerAdapter.isEnabledFor logging.LoggerAdapter.getEffectiveLevel
        {" ".join(_LOG_CALLS)}
    """,
    Purity.READS: """
        os._Environ.__getitem__ logging.Logger.isEnabledFor logging.Logger.getEffectiveLevel warnings.warn
        logging.getLogger abc.ABCMeta.__instancecheck__ abc.ABCMeta.__subclasscheck__ builtins.type.__subclasses__
        abc.get_cache_token posix.getpid posix.getcwd sys.getrecursionlimit thread.get_ident thread.get_native_id
        sys.exc_info sys.exception numpy._core._ufunc_config.geterr numpy._core.arrayprint.get_printoptions
    """,
    Purity.STATEFUL: "blake2 hashlib md5 sha1 sha2 sha256 sha3 sha512 zlib",
    Purity.HARMLESS: "gc.collect",
    Purity.EFFECT: """
        builtins.breakpoint builtins.input builtins.open builtins.print
        datetime.date.today datetime.datetime.now datetime.datetime.today datetime.datetime.utcnow
        weakref.finalize importlib.reload pickle.dump pickle.load pickle.Pickler pickle.Unpickler
        numpy.fromfile numpy.ndarray.tofile numpy.ndarray.dump numpy.memmap numpy.lib._npyio_impl
        torch.serialization.load torch.cuda.memory torch.accelerator.memory torch.profiler.profiler
        torch.autograd.profiler.profile torch.random.initial_seed torch.cuda.random.initial_seed
        torch._tensor_str.set_printoptions
        torch.cuda.utilization torch.cuda.memory_usage torch.cuda.streams.Event.elapsed_time
    """,
}
TABLE = {name: purity for purity, names in _ENTRIES.items() for name in names.split()}
# Their work shows as ops and launches, or is on arrays, which have guards.
_LIBRARIES = {"torch", "numpy", "triton", "graphtrack"}
# These call what they are given from C, where no profile hook sees it.
CALL_FROM_C = {"map", "filter", "iter", "partial", "starmap", "defaultdict", "reduce", "call", "sorted"}


@functools.lru_cache(maxsize=8192)
def of_name(name: str) -> Purity:
    package, rest = name.partition(".")[0], name
    while rest:
        if rest in TABLE:
            return TABLE[rest]
        rest = rest.rpartition(".")[0]
    if package in _LIBRARIES:
        return Purity.PURE
    return Purity.EFFECT if {package, f"_{package}"} & sys.stdlib_module_names else Purity.EXTENSION


def full_name(module: str, qualname: str) -> str:
    if module.partition(".")[0] in sys.stdlib_module_names:
        module = module.removeprefix("_py_").lstrip("_").replace("collections_abc", "collections.abc")
    return f"{module}.{qualname}"


def name_of_builtin(function: Any) -> str:
    """A method goes by the class that implements it, and not by its object's."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if module := getattr(function, "__module__", None):
        return full_name("numpy" if module.startswith("numpy.") else module, name)
    if type(owner) is types.ModuleType:
        return full_name(owner.__name__, name)
    bases = (*owner.__mro__, *type(owner).__mro__) if issubclass(type(owner), type) else type(owner).__mro__  # type: ignore[union-attr]
    cls = next((base for base in bases if isinstance(vars(base).get(name), _C_METHODS)), type(owner))
    return full_name(cls.__module__, f"{cls.__name__}.{name}")


_C_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)
