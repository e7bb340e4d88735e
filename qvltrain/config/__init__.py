"""The typed configuration. Nothing here imports torch."""

from qvltrain.config.load import ConfigSource, load_config, to_dict, to_yaml
from qvltrain.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config", "to_dict", "to_yaml"]
