"""Runs mpi4py's test suite, from its source directory, without the tests that the arguments name."""

import runpy
import sys
import unittest

left_out = set(sys.argv[1:])
all_names = unittest.TestLoader.getTestCaseNames


def names_without(loader, case):
    return [name for name in all_names(loader, case) if f"{case.__name__}.{name}" not in left_out]


unittest.TestLoader.getTestCaseNames = names_without
sys.argv = ["test/main.py"]
sys.path.insert(0, "test")
runpy.run_path("test/main.py", run_name="__main__")
