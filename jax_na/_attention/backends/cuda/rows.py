"""Triangle attention on the flash kernels."""

import dataclasses

from jax_na._attention.backends.cuda.backend import Cuda
from jax_na._attention.backends.cuda.launcher import CudaLauncher
from jax_na._attention.native.rows import RowsAsBand
from jax_na._transform.operation import Operands


class _Averaging(Cuda):
    def launcher(self, operands: Operands, with_ranges: bool = False) -> CudaLauncher:
        launcher = super().launcher(operands, with_ranges)
        return dataclasses.replace(launcher, averages_empty_rows=True)


class CudaRows(RowsAsBand):
    terms, refusal, band_type = Cuda.terms, Cuda.refusal, _Averaging
