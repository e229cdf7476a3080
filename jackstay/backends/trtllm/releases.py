"""What differs among the releases of TensorRT-LLM whose source jackstay was written against."""

from dataclasses import dataclass

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from jackstay.config import GpuOptions
from jackstay.errors import SetupError


@dataclass(frozen=True)
class Release:
    needs_cpp_sampler: bool
    """`TorchSampler`, the default of `LLM`, ignores penalties, bad words, `min_p` and seeds.

    `TRTLLMSampler` honours them, but it takes no drafts and ranks no tokens.
    """


# Each of these has `SamplingParams._bad_word_ids` and `LLM._check_health`, which are private,
# as well as `prompt_ignore_length` and cache salts. Check all four before adding a row.
RELEASES = {
    ">=1.2.0,<=1.3.0rc24": Release(needs_cpp_sampler=True),
    ">1.3.0rc24,<1.5": Release(needs_cpp_sampler=False),
}


def find_release(installed: str, options: GpuOptions) -> Release:
    version = options.assume_trtllm_version or installed
    try:
        parsed = Version(version)
    except InvalidVersion:
        raise SetupError(f"{version!r} is no version of TensorRT-LLM, such as 1.2.1.") from None
    for versions, release in RELEASES.items():
        if SpecifierSet(versions).contains(parsed, prereleases=True):
            return release
    raise SetupError(
        f"jackstay knows TensorRT-LLM 1.2 to 1.4, not {version}. Install one of those, or pass "
        "--assume-trtllm-version with the nearest of them and then run `jackstay verify`."
    )
