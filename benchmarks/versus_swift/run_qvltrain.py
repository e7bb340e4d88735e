"""One rank of qvltrain, for each comparison's folder in turn."""

import sys
from pathlib import Path

import qvltrain


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        config, module = qvltrain.load_config(folder / "qvltrain.yaml"), None
        if config.task == "grpo":
            from benchmarks.versus_swift.replaying_grpo import ReplayingGRPOModule as module
        qvltrain.fit(config, module=module)


if __name__ == "__main__":
    main()
