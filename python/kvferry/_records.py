"""The plain values that calls take and give. The extension builds and reads them by position."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, SupportsIndex, TypeAlias

from ._errors import Outcome

if TYPE_CHECKING:
    from ._core import Region

Tensor: TypeAlias = Any
"""Whatever has DLPack or the buffer protocol, in host or CUDA memory. It is never copied."""
DType: TypeAlias = Any
"""A torch or NumPy dtype, or a name such as "bf16", "BF16", "bfloat16" or "fp8_e4m3"."""
Shape: TypeAlias = int | Sequence[int]
Integers: TypeAlias = Iterable[SupportsIndex]
"""A list, a range, or a one-dimensional integer array in host memory."""
Transport: TypeAlias = Literal["auto", "verbs", "tcp", "shm", "cuda"]
HandleKind: TypeAlias = Literal["fabric", "posix_descriptor", "legacy_ipc"]
Awaiting: TypeAlias = Literal["other_side", "space", "data", "bytes", "stop"]


class Deadlines(NamedTuple):
    """In seconds. None keeps the default."""

    space: float | None = None
    peer: float | None = None
    transfer: float | None = None
    connect: float | None = None
    silence: float | None = None
    fence: float | None = None


class VerbsConfig(NamedTuple):
    """None keeps the default."""

    devices: Sequence[str] = ()
    gid_index: int | None = None
    traffic_class: int | None = None
    service_level: int | None = None
    pkey_index: int | None = None
    queue_pairs: int | None = None
    ack_timeout: int | None = None
    pack_threshold: int | None = None
    max_mtu: int | None = None


class LinkInfo(NamedTuple):
    peer: str
    transport: Transport
    gpu_transport: Transport


class EngineStats(NamedTuple):
    """Totals since the engine started."""

    bytes_written: int
    bytes_read: int
    refused_connections: int
    refused_transfers: int
    fences: int
    work_requests: int
    doorbells: int
    completions: int
    gpu_to_gpu_bytes: int


class Notification(NamedTuple):
    peer: str
    text: str


class RemoteRegion(NamedTuple):
    """Names a region of a peer."""

    id: int
    size: int
    address: int
    name: str


class Repeat(NamedTuple):
    """Repeats a field's piece within each page, such as once a token or once a head."""

    times: int = 1
    local_stride: int = 0
    remote_stride: int = 0


class PageField(NamedTuple):
    """For each pair of pages, `length` bytes at offset + page x stride + i x outer + j x inner."""

    local: "Region"
    remote: RemoteRegion
    length: int
    local_stride: int
    remote_stride: int
    local_offset: int = 0
    remote_offset: int = 0
    outer: Repeat = Repeat()
    inner: Repeat = Repeat()


class Concluded(NamedTuple):
    """A room whose source may change again."""

    room: int
    outcome: Outcome
    transport: Transport


class EmbeddingItem(NamedTuple):
    """`rows` counts the whole item. `position` comes back with it: by default, its place in the list."""

    bootstrap: str
    room: int
    rows: int
    position: int | None = None


class LandedItem(NamedTuple):
    """This rank's share of an item. An empty shard has no slot."""

    request: int
    position: int
    room: int
    slot: int | None
    row_start: int
    row_count: int
    rows: int
    sharded: bool
    deepstack_levels: int
    transport: Transport


class EndedRequest(NamedTuple):
    request: int
    outcome: Outcome


class Settled(NamedTuple):
    """Both lists are in the same order on every rank."""

    items: list[LandedItem]
    ended: list[EndedRequest]


class SlotCounts(NamedTuple):
    free: int
    receiving: int
    awaiting_release: int
    held: int


class KvPart(NamedTuple):
    """Paged tensors, whose shapes and strides give the layout.

    `tensors` is a list with one for each layer, or one tensor. `axes` names their axes in order, such as
    "kv page token head dim", from:

    - layer: in one tensor for all layers. Without it, one tensor belongs to no layer, as an aux row does.
    - kv: K and then V. Otherwise `v` holds the V tensors, or there are none, as with MLA.
    - page, and token within it. With no page axis, the token axis is split into pages of `page_tokens`.
    - head: this rank's heads. Without it, every rank holds everything.
    - dim: one head's contiguous elements.

    `heads` counts the whole model's; give it where ranks outnumber them. `layers` numbers the tensors, if
    they are not this stage's layers in order. `dtype` replaces the tensors' own, with one of equal size.
    """

    tensors: Tensor | Sequence[Tensor]
    axes: str
    v: Tensor | Sequence[Tensor] | None = None
    page_tokens: int | None = None
    heads: int | None = None
    layers: Integers | None = None
    dtype: DType | None = None
    follows_cache: bool = False


class KvLayout(NamedTuple):
    """Where a rank keeps its KV cache.

    `layers` are this PP stage's, by default as many as the cache has, from 0. `total_layers` is by default
    where they end.
    """

    cache: KvPart
    extras: Mapping[str, KvPart] | None = None
    model: str = ""
    tp_size: int = 1
    tp_rank: int = 0
    pp_size: int = 1
    pp_rank: int = 0
    layers: range | None = None
    total_layers: int | None = None


class Pages(NamedTuple):
    """The pages that hold some tokens, in token order. A bare list or array stands for `Pages(list)`.

    The first page holds `first_token`. `extras` gives the pages of the parts that do not follow the cache.
    """

    pages: Integers = ()
    first_token: int = 0
    end_token: int | None = None
    extras: Mapping[str, "Pages | Integers"] | None = None


class KvRequest(NamedTuple):
    """`tokens` counts the whole prompt. Without `pages` the request waits for space, until `grant`."""

    bootstrap: str
    room: int
    tokens: int
    pages: Pages | Integers | None = None


class LandedLayers(NamedTuple):
    request: int
    layers: range


class EndedKvRequest(NamedTuple):
    """With `pages_held`, an RDMA device that stopped answering may yet write the pages: never reuse them."""

    request: int
    outcome: Outcome
    transport: Transport
    pages_held: bool


class KvSettled(NamedTuple):
    """Both lists are in the same order on every rank."""

    landed: list[LandedLayers]
    ended: list[EndedKvRequest]


class Nccl(NamedTuple):
    """Fan-out by NCCL on one GPU.

    `communicator` and `stream` borrow a framework's ncclComm_t and cudaStream_t, which must outlive the
    group. Without a communicator, the group makes both.
    """

    device: int = 0
    communicator: int | None = None
    stream: int | None = None
    buffer_bytes: int | None = None


class WholeItem(NamedTuple):
    """Where all rows of a landed item go on this rank, and its deepstack rows if it has any."""

    item: LandedItem
    rows: Tensor
    deepstack: Tensor | None = None


class SharedGpuMemory(NamedTuple):
    kind: HandleKind
    by_rank: list[Tensor]
