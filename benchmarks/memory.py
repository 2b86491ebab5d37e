"""This process's resident memory, as Linux reports it."""

from pathlib import Path


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    kibibytes = dict(line.split(":", 1) for line in lines)[field].split()[0]
    return int(kibibytes) * 1024 / 1e6


def reset_peak() -> None:
    """Makes the peak start again from what is resident now."""
    Path("/proc/self/clear_refs").write_text("5")


def peak_mb() -> float:
    """The most that was resident since the last reset."""
    return _megabytes("VmHWM")


def data_mb() -> float:
    """What is resident now, without the pages of shared libraries."""
    return _megabytes("RssAnon")


def peak_data_mb() -> float:
    """The peak, without the pages of shared libraries."""
    return peak_mb() - _megabytes("RssFile")
