"""Where nodes come from. Subclass `Provider`, and name it in cluster.toml as `type = "module:Class"`.

A provider runs in the head, which loads it by that name. The two built-in providers here are loaded in the
same way. Start with `_local.py`.
"""

from actors.wire import set_public_module
from runtime.model._providers import INSTANCE_LABEL, NODE_TYPE_LABEL, Instance, Invitation, NodeType, Provider

__all__ = ["INSTANCE_LABEL", "NODE_TYPE_LABEL", "Instance", "Invitation", "NodeType", "Provider"]

set_public_module(__name__, map(globals().get, __all__))
