"""The scheduler's job that this process is in, if any."""

import os
from collections.abc import Mapping

_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_SLURM_GRANTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def job_id(environ: Mapping[str, str]) -> str | None:
    for name in _JOB_IDS:
        if environ.get(name):
            return environ[name]
    return None


def ends_with_its_command(environ: Mapping[str, str]) -> bool:
    """Whether a process that outlived this one would be killed: in a job, a pod, or a container of its own."""
    return bool(job_id(environ)) or "KUBERNETES_SERVICE_HOST" in environ or 1 in (os.getpid(), os.getppid())


def was_granted_no_gpu(environ: Mapping[str, str]) -> bool:
    """Whether this is a Slurm job with no GPU. Its variables are unset, which elsewhere means every card."""
    return "SLURM_JOB_ID" in environ and not any(name in environ for name in (*_SLURM_GRANTS, *_VISIBILITY))
