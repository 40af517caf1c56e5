"""Telling a worker's libraries what share of the node it was granted."""

from collections.abc import Mapping, Sequence

from runtime.model._needs import Grant

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def share_variables(
    grant: Grant | None, devices: Sequence[str], inherited: Mapping[str, str]
) -> dict[str, str]:
    """The environment variables to set, before any library has read them."""
    cpus, gpus = (grant.cpus, grant.gpus) if grant else (0.0, ())
    # BLAS libraries fall back on OpenMP's variable, so ours would hide a choice made with that one alone.
    chosen = inherited.get("OMP_NUM_THREADS", "")
    threads = chosen if chosen.isdigit() else str(max(1, int(cpus)))
    variables = {name: threads for name in _THREAD_COUNTS if name not in inherited}
    if devices:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices[position] for position in sorted(gpus))
    return variables
