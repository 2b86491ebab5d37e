"""The code that is timed: a module for each library, a function for each contender.

A function takes a `Clock` and its case's parameters, makes its inputs, and hands its step to the
clock. A module runs no op on import, because the worker forks after importing it.
"""
