"""Builds the TRIV2 binding ahead of time, for an image that has no compiler or no headers."""

import argparse
import sys
from pathlib import Path

from inference_engine.errors import BackendUnavailableError
from inference_engine_triv2 import binding, locate


def main() -> None:
    parser = argparse.ArgumentParser(prog=binding.COMMAND, description=__doc__)
    parser.add_argument("output", type=Path, help="the file to write, such as triv2-binding.so")
    parser.add_argument("--headers", help=f"their directory; by default {locate.HEADER_DIRECTORY}")
    arguments = parser.parse_args()
    output = arguments.output.absolute()
    try:
        binding.publish(binding.build(locate.headers(arguments.headers)), output)
    except BackendUnavailableError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{output} cannot be written: {error.strerror}.")
    print(f"Built. Name it in the INI's [NPU backend] section:\nbinding = {output}")


if __name__ == "__main__":
    main()
