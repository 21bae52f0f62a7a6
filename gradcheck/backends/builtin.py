"""The ways to name a backend, and those that have a name, described without importing them."""

from dataclasses import dataclass
from typing import Literal

Mode = Literal["lowered", "native", "forward"]


@dataclass(frozen=True)
class Command:
    """A program that speaks the command protocol."""

    words: tuple[str, ...]
    directory: str = "."
    """Where it runs."""


@dataclass(frozen=True)
class Scope:
    """What a backend says beforehand that it can be asked. `None` stands for anything."""

    operators: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    nests: bool = False
    """Whether it can differentiate its own vjp."""

    def has(self, operator: str) -> bool:
        return self.operators is None or operator in self.operators

    def takes(self, dtype: str) -> bool:
        return self.dtypes is None or dtype in self.dtypes

    @staticmethod
    def lack_of(operator: str) -> str:
        return f"it has no row for {operator}"


@dataclass(frozen=True)
class Builtin:
    """A backend that ships with gradcheck."""

    name: str
    adapter: str
    """`module:attribute` under `gradcheck.backends.adapters`."""
    distributions: tuple[str, ...]
    """The names under which the engine is published."""
    modes: tuple[Mode, ...]
    """The modes in which it is of use, the default first."""
    summary: str
    install: str = "pip install ."
    """The command that installs it, from a clone of gradcheck."""
    own_interpreter: bool = False
    """Whether its requirements conflict with ours, so that it is run with `--python`."""


_BOTH_WAYS: tuple[Mode, ...] = ("native", "forward")
_ONNXRUNTIME = ("onnxruntime", "onnxruntime-gpu")
_OPENCV = (
    "opencv-python-headless",
    "opencv-python",
    "opencv-contrib-python-headless",
    "opencv-contrib-python",
)


def _extra(
    name: str, adapter: str, distributions: tuple[str, ...], modes: tuple[Mode, ...], summary: str
) -> Builtin:
    module = name.replace("-", "_")
    return Builtin(name, f"{module}:{adapter}", distributions, modes, summary, f'pip install ".[{name}]"')


BUILTINS = {
    builtin.name: builtin
    for builtin in (
        Builtin(
            "onnxruntime",
            "onnxruntime:OnnxRuntime",
            _ONNXRUNTIME,
            ("lowered",),
            "CPU, graph optimisations on",
        ),
        Builtin(
            "onnxruntime-noopt",
            "onnxruntime:Unoptimized",
            _ONNXRUNTIME,
            ("lowered",),
            "CPU, graph optimisations off",
        ),
        Builtin("reference", "reference:Reference", ("onnx",), ("lowered",), "onnx.reference"),
        Builtin("precise", "precise:Precise", ("gradcheck",), ("lowered",), "float64, rounded at each node"),
        _extra("openvino", "OpenVino", ("openvino",), ("lowered",), "OpenVINO on the CPU"),
        _extra("tract", "Tract", ("tract",), ("lowered",), "tract"),
        _extra("opencv", "OpenCv", _OPENCV, ("lowered",), "OpenCV's dnn module"),
        _extra("tvm", "Tvm", ("apache-tvm",), ("native", "lowered"), "Relax, compiled by LLVM"),
        _extra("tinygrad", "Tinygrad", ("tinygrad",), ("native", "lowered"), "tinygrad; needs clang"),
        _extra("iree", "Iree", ("iree-base-compiler",), ("lowered",), "IREE, compiled for the CPU"),
        _extra("onnx-ad", "OnnxAd", ("onnx-ad",), _BOTH_WAYS, "its graphs, run on precise"),
        _extra("onnxsim", "OnnxSim", ("onnxsim",), ("native",), "its graphs, run on precise"),
        _extra("onnx2torch", "Onnx2Torch", ("onnx2torch",), ("native",), "its modules, under autograd"),
        _extra("onnx2pytorch", "Onnx2PyTorch", ("onnx2pytorch",), ("native",), "its modules, under autograd"),
        _extra("torch", "EAGER", ("torch",), _BOTH_WAYS, "PyTorch's own functions"),
        Builtin(
            "torch-compile",
            "torch:COMPILED",
            ("torch",),
            _BOTH_WAYS,
            "the same, compiled; needs g++",
            'pip install ".[torch]"',
        ),
        _extra("jax", "TABLE", ("jax",), _BOTH_WAYS, "JAX's own functions, under jit"),
        _extra("mlx", "TABLE", ("mlx",), _BOTH_WAYS, "MLX's own functions, on the CPU"),
        Builtin(
            "ort-training",
            "ort_training:OrtTraining",
            ("onnxruntime-training-cpu", "onnxruntime-training"),
            ("native",),
            "ONNX Runtime's own gradients",
            'pip install onnxruntime-training-cpu==1.19.2 onnx==1.16.2 "numpy<2"',
            own_interpreter=True,
        ),
        Builtin(
            "mxnet",
            "mxnet:MxNet",
            ("mxnet",),
            ("native",),
            "Apache MXNet's autograd",
            "pip install mxnet==1.9.1 onnx==1.16.2 numpy==1.23.5",
            own_interpreter=True,
        ),
        Builtin(
            "singa",
            "singa:Singa",
            ("singa",),
            ("native",),
            "Apache SINGA's autograd",
            "pip install onnx==1.15.0 numpy==1.23.5 protobuf==4.25.3, and SINGA 5.1 built from source",
            own_interpreter=True,
        ),
    )
}
