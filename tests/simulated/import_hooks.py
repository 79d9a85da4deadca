"""Acting on a library once it is imported, without importing it."""

import sys
from importlib.machinery import PathFinder


def after_import(name, action):
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name, action):
        self._name, self._action = name, action

    def find_spec(self, name, path, target=None):
        if name != self._name or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module):
            execute(module)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec
