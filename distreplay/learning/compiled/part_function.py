"""Calling one function of a library with tensors. shell.h is the other side."""

import ctypes
import operator
import weakref
from itertools import compress
from typing import Any

import torch
from torch import Tensor

_to_handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
_take_back = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs  # frees the handles, and returns their tensors


class PartFunction:
    """Most inputs, such as the weights, are the same tensors in every call. It makes their handles only once."""

    def __init__(self, library: ctypes.PyDLL, name: str) -> None:
        self._function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)((name, library))
        self._is_kept: list[bool] = []  # for each input
        self._kept: list[Tensor] = []
        self._others: list[int] = []  # the places of the inputs that are not kept
        self._handles: list[Any] = []
        self._owned: list[Any] = []  # those of the kept inputs
        weakref.finalize(self, _take_back, self._owned)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if not self._is_kept:
            self._keep(inputs, [True] * len(inputs))
        elif not all(map(operator.is_, compress(inputs, self._is_kept), self._kept)):
            kept = iter(self._kept)
            self._keep(inputs, [is_kept and x is next(kept) for x, is_kept in zip(inputs, self._is_kept, strict=True)])
        handles = self._handles
        passing = _to_handles([inputs[place] for place in self._others])
        for place, handle in zip(self._others, passing, strict=True):
            handles[place] = handle
        try:
            return _take_back(self._function(handles))
        finally:
            _take_back(passing)

    def _keep(self, inputs: list[Tensor], is_kept: list[bool]) -> None:
        _take_back(self._owned)
        self._is_kept = is_kept
        self._kept = list(compress(inputs, is_kept))
        self._owned[:] = _to_handles(self._kept)
        self._others = [place for place, flag in enumerate(is_kept) if not flag]
        owned = iter(self._owned)
        self._handles = [next(owned) if flag else None for flag in is_kept]
