"""Making a kubeconfig's exec plug-in work with lightkube, or refusing it before anything starts."""

import json
import shutil

from lightkube import ConfigError
from lightkube.config.kubeconfig import SingleConfig
from lightkube.config.models import NameValue

_GROUP = "client.authentication.k8s.io"
_VERSIONS = (f"{_GROUP}/v1", f"{_GROUP}/v1beta1", f"{_GROUP}/v1alpha1")


def adapt_plugin(config: SingleConfig) -> None:
    """Run the plug-in as kubectl does. lightkube refuses v1, and does not tell a plug-in what is wanted."""
    if config.user is None or (plugin := config.user.exec) is None or config.user.token:
        return
    if plugin.apiVersion not in _VERSIONS:
        raise ConfigError(f"its exec plug-in's apiVersion must be {_VERSIONS[0]}")
    if "/" in plugin.command:
        plugin.command = str(config.abs_file(plugin.command))
    if shutil.which(plugin.command) is None:
        raise ConfigError(f"its exec plug-in {plugin.command} is not installed")
    spec = {"interactive": False, "cluster": {"server": config.cluster.server}}
    request = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": spec}
    plugin.env = [*(plugin.env or ()), NameValue("KUBERNETES_EXEC_INFO", json.dumps(request))]
    # Every version answers with the token in the same place.
    plugin.apiVersion = f"{_GROUP}/v1beta1"
