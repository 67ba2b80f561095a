"""The errors for values that no scale can be fitted to."""

from qtool.errors import QtoolError


def nan_error() -> QtoolError:
    return QtoolError("nonfinite", "it holds NaN, which cannot be quantized; mend or --exclude it")


def infinity_error(advice: str) -> QtoolError:
    return QtoolError("nonfinite", f"it holds infinity, to which no scale can be fitted; {advice}")


def float16_scale_error(peak: float, type: str, advice: str) -> QtoolError:
    return QtoolError(
        "overflow",
        f"it holds a value of magnitude {peak:.6g}, for which {type} would need a scale beyond "
        f"float16; {advice}",
    )


def overflow_error(type: str) -> QtoolError:
    return QtoolError(
        "overflow",
        f"it holds a value so near the end of float32 that {type} would round it to infinity; "
        "mend or --exclude it",
    )
