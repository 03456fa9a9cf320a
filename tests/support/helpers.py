"""Sandbox factories, in a module that a helper process can import."""

import os
import time


def throw(error):
    raise error


def endless(folder):
    (folder / str(os.getpid())).touch()
    time.sleep(1000)


def evaluator(error=None):
    if error:
        raise error
    return lambda expression, value: eval(expression, {"os": os, "time": time, "throw": throw, "value": value})
