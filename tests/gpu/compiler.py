"""Compiles a step for an H100 with XLA, and reads in the result what becomes of the tables."""

import ctypes
import functools
import re
from pathlib import Path

import tensorflow as tf
from gpu import steps
from native import build

INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)$", re.MULTILINE
)
# These hand on a buffer, or hold instructions that are listed themselves.
PASSING = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call"}


class Refused(Exception):
    pass


@functools.cache
def _entry():
    include = tf.sysconfig.get_include()
    folders = ["", "/external/highwayhash", "/external/farmhash_archive/src"]
    command = [build.CXX, "-std=c++17", "-fPIC", "-DNDEBUG", f"-DCACHE_KEY={tf.__version__}"]
    command += [f"-isystem{include}{folder}" for folder in folders]
    units = [(command, Path(__file__).with_suffix(".cc"))]
    libraries = [*tf.sysconfig.get_link_flags(), "-l:libtensorflow_cc.so.2"]
    library = build._library("xla-gpu", units, [build.CXX, "-shared"], libraries, jobs=1)
    entry = ctypes.CDLL(library).compile_for_h100
    entry.restype = ctypes.c_char_p
    entry.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_bool)]
    return entry


def lowered(step, batch):
    """The serialized HLO module, before any device's passes."""
    with steps.seeing_a_gpu():
        function = tf.function(step, jit_compile=True, autograph=False)
        return function.experimental_get_compiler_ir(batch)(stage="hlo_serialized")


def compiled(module):
    """The optimized module as text, once the compiler has also made its machine code."""
    accepted = ctypes.c_bool()
    text = _entry()(module, len(module), ctypes.byref(accepted)).decode()
    if not accepted:
        raise Refused(text)
    return text


def _shapes(types):
    return [tuple(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", types)]


def _described(name, types, op, rest):
    made_by = re.search(r'op_name="(.*?)"', rest)
    return f"{name} = {types} {op}" + (f", for the node {made_by[1]}" if made_by else "")


def copies(program, shapes):
    """The copies of anything with one of these shapes, but for those that spread a constant."""
    instructions = INSTRUCTION.findall(program)
    filled = {name for name, _, op, _, _ in instructions if op == "broadcast"}
    return [
        _described(name, types, op, rest)
        for name, types, op, operand, rest in instructions
        if op in ("copy", "copy-start") and operand not in filled and set(_shapes(types)) & shapes
    ]


def sweeps(program, classes):
    """The instructions that write something for every class, but for custom calls in place."""
    found = []
    for name, types, op, _, rest in INSTRUCTION.findall(program):
        aliases = re.search(r"output_to_operand_aliasing=(\S+ .*?\)\})", rest)
        in_place = re.findall(r"\{(\d+)\}: ", aliases[1]) if aliases and op == "custom-call" else []
        results = re.findall(r"\w+\[[\d,]*\]", types)
        fresh = [result for i, result in enumerate(results) if str(i) not in in_place]
        if op not in PASSING and any(classes in shape for shape in _shapes("".join(fresh))):
            found.append(_described(name, types, op, rest))
    return found
