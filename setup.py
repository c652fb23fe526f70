from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "samerun.kernels._native",
            sorted(glob("src/samerun/kernels/*.c")),
            depends=glob("src/samerun/kernels/*.h"),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # Without the second flag, GCC will not vectorise a choice between two floats.
            extra_compile_args=["-O3", "-fno-trapping-math"],
            py_limited_api=True,
            optional=True,
        ),
        # A plain shared library, which the probe loads with ctypes from whichever Python the job uses.
        Extension(
            "samerun.probe._digest",
            ["src/samerun/probe/digest.c"],
            extra_compile_args=["-O3"],
            py_limited_api=True,
            optional=True,
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
