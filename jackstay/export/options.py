"""What `jackstay export` asks beyond the settings of `jackstay serve`."""

from cyclopts import Parameter
from pydantic import BaseModel, ConfigDict, Field, PositiveInt


@Parameter(name="*", group="Export")
class ExportOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = Field(None, pattern=r"^[a-z]([-a-z0-9]*[a-z0-9])?$", max_length=40)
    """The name of the Kubernetes objects and of their Secret. Default: from the model's."""
    image: str | None = Field(None, pattern=r"^[a-z0-9][\w./:@-]*$")
    """The image's name, with the registry that the cluster pulls from. Default: NAME:VERSION."""
    min_replicas: PositiveInt = 1
    """The fewest servers that the autoscaler keeps."""
    max_replicas: PositiveInt = 4
    """The most. Above 1, the cache volume must be ReadWriteMany."""
    target_queue_depth: PositiveInt | None = None
    """Sequences per server above which it adds one. Default: half of --max-batch-size."""
    num_nodes: PositiveInt = 1
    """Machines that one model spans. Above 1 gives a LeaderWorkerSet, on the pytorch backend."""
    cache_gib: PositiveInt = 100
    """The size of the volume for models and engines."""
    storage_class: str | None = None
    """The volume's StorageClass. Default: the cluster's."""
