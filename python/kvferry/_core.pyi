from collections.abc import Coroutine, Generator, Iterable, Sequence
import socket
from typing import Any, overload

from typing_extensions import Self

import kvferry


def version() -> str:
    """The release, such as 0.1.0."""

class BootstrapServer:
    """The HTTP server at which senders, receivers and groups meet."""

    def __init__(self, listen: str = '127.0.0.1:8998', *, advertise: str = '', embedded: bool = False, secret: str = '') -> None:
        """
        Listens on HOST:PORT, where port 0 takes a free one.

        An `embedded` server belongs to one sending node, so warm handoffs use no HTTP.
        """

    @property
    def url(self) -> str:
        """Such as http://127.0.0.1:8998."""

    @property
    def port(self) -> int:
        """The port that it listens on."""

    def close(self) -> None:
        """Stops serving. Transfers under way do not need it."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

def bootstrap_token(secret: str = '') -> str:
    """The bearer token of HTTP requests that change a server's state."""

class Region:
    """
    Memory that stays registered, and alive, until it or its engine is closed.
    """

    @property
    def tensor(self) -> kvferry.Tensor:
        """What was registered or allocated."""

    @property
    def id(self) -> int:
        """As in a peer's RemoteRegion."""

    @property
    def size(self) -> int:
        """In bytes."""

    def close(self) -> None:
        """
        Returns once nothing will touch the memory again. Transfers that use it fail.
        """

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

class Ready:
    """Lets a chunk be sent early: nothing is read from it until this is set."""

    def __init__(self) -> None:
        """Starts unset."""

    def set(self) -> None:
        """Call it after the last store to the source."""

    def is_set(self) -> bool:
        """Whether it has been set."""

class Engine:
    """One for each rank. It owns a port, a thread and the regions."""

    def __init__(self, listen: str = '127.0.0.1:0', *, ports: tuple[int, int] | None = None, advertise: str = '', transport: str = 'auto', verbs: kvferry.VerbsConfig | None = None, deadlines: kvferry.Deadlines | None = None, ring_budget: int = 268435456, secret: str = '') -> None:
        """
        Listens on HOST or HOST:PORT. Port 0 takes a free one, from the first to the last of `ports`.

        `transport` is auto, verbs, tcp, shm or cuda. Without a `secret` it reads KVFERRY_SECRET,
        KVFERRY_SECRET_FILE or the user's own file.
        """

    @property
    def address(self) -> str:
        """HOST:PORT, as peers should dial it."""

    def register(self, tensor: kvferry.Tensor, name: str = '') -> Region:
        """
        Lets peers read and write a contiguous tensor, in host or GPU memory. They see the name.
        """

    def allocate(self, shape: kvferry.Shape, dtype: kvferry.DType = 'uint8', name: str = '') -> Region:
        """
        Zeroed, registered memory, which a peer on this host copies from directly.

        The region's `tensor` is torch's for a torch dtype, NumPy's for a NumPy dtype, and a DLPack object
        for a name. It stays valid after the region is closed.
        """

    def peer(self, address: str) -> Peer:
        """
        Another engine, by HOST:PORT. It connects on first use, and again after a failure.
        """

    def notifications(self, timeout: float | None = 0.0) -> list[kvferry.Notification]:
        """
        Takes those that have arrived, waiting up to `timeout` seconds for the first.
        """

    def notifications_async(self, timeout: float | None = None) -> Coroutine[Any, None, list[kvferry.Notification]]:
        """As `notifications`, to be awaited."""

    def fileno(self) -> int:
        """
        Readable while there are notifications. Poll it; do not read or close it.
        """

    def ready_after_stream(self, stream: int, device: int = 0) -> Ready:
        """Set once the work that is now in a cudaStream_t has ended."""

    def ready_after_event(self, event: int, device: int = 0, owner: object | None = None) -> Ready:
        """
        Set once a cudaEvent_t has completed. Until then it must not be recorded again, and `owner` is kept
        alive.
        """

    def links(self) -> list[kvferry.LinkInfo]:
        """The open links, and the transport of each."""

    def stats(self) -> kvferry.EngineStats:
        """Totals since the engine started."""

    def close(self) -> None:
        """Ends every transfer and room as cancelled, and closes the regions."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

class Batch:
    """What to copy, in bytes. It can be used again, and its calls chain."""

    def __init__(self) -> None:
        """Starts empty."""

    def add(self, local: Region, remote: kvferry.RemoteRegion, *, local_offset: int = 0, remote_offset: int = 0, length: int | None = None) -> Batch:
        """One copy, by default of the rest of the local region."""

    def add_spans(self, local: Region, remote: kvferry.RemoteRegion, local_offsets: kvferry.Integers, remote_offsets: kvferry.Integers, lengths: kvferry.Integers) -> Batch:
        """Many copies between two regions."""

    def add_pages(self, local_pages: kvferry.Integers, remote_pages: kvferry.Integers, fields: Iterable[kvferry.PageField]) -> Batch:
        """
        Every field of every pair of pages. It costs what the lists cost, however many pieces they make.
        """

class Completion:
    """
    A write or read under way, which may be awaited. Its memory is in use until it has an outcome.
    """

    def poll(self) -> kvferry.Outcome | None:
        """The outcome, or None while it is under way."""

    def wait(self, timeout: float | None = None) -> bool:
        """
        True once it has landed; raises if it failed. After `timeout` (False) or Ctrl-C, it carries on.
        """

    def __await__(self) -> Generator[Any, None, None]: ...

class _Bell:
    def __init__(self) -> None: ...

    def ring_after(self, completion: Completion) -> int: ...

    def take(self) -> list[int]: ...

    def fileno(self) -> int: ...

class Peer:
    """
    Another engine. Transfers that are open together may land in any order.
    """

    def regions(self) -> list[kvferry.RemoteRegion]:
        """Its regions, oldest first."""

    def region(self, name: str) -> kvferry.RemoteRegion:
        """Its newest region of that name."""

    def transport(self) -> kvferry.Transport:
        """Connects, and gives the transport in use."""

    def write(self, batch: Batch, *, notification: str = '', timeout: float | None = None) -> None:
        """
        Copies local to remote, or raises. The peer gets a `notification` once the bytes are in place.

        A timeout or Ctrl-C cuts the link. Either way, the local memory is out of use when the call ends.
        """

    def read(self, batch: Batch, *, timeout: float | None = None) -> None:
        """As `write`, from remote to local."""

    def start_write(self, batch: Batch, *, notification: str = '', timeout: float | None = None) -> Completion:
        """As `write`, without waiting."""

    def start_read(self, batch: Batch, *, timeout: float | None = None) -> Completion:
        """As `read`, without waiting."""

class Poll:
    """
    The state of every staged request, in staging order. Ranks reduce it by MIN.

    Through DLPack it is a writable int32 array of two rows, `codes` and `landed`:
    `all_reduce(torch.from_dlpack(poll), ReduceOp.MIN)` reduces it in place.
    """

    def __init__(self, requests: Sequence[int], codes: Sequence[int], landed: Sequence[int]) -> None:
        """From lists that were reduced elsewhere."""

    @property
    def requests(self) -> list[int]:
        """Their ids."""

    @property
    def codes(self) -> list[int]:
        """For each: 0 failed, 1 receiving or 2 landed."""

    @property
    def landed(self) -> list[int]:
        """For each: how many of its leading items or layers have landed."""

    def __len__(self) -> int: ...

    def __repr__(self) -> str: ...

    def __reduce__(self) -> tuple[Any, ...]: ...

    def __dlpack__(self, **options: Any) -> Any: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...

def agree(polls: Iterable[Poll]) -> Poll:
    """Reduces the ranks' polls by MIN, for a caller that can see them all."""

class RoomSender:
    """What both senders share. An engine has one at a time."""

    def begin(self, room: int) -> bool:
        """
        Opens a room, which `concluded` will report once. False if this sender has begun it before.
        """

    def fail(self, room: int, reason: str) -> None:
        """Gives up on a room, and tells its receivers why."""

    def concluded(self) -> list[kvferry.Concluded]:
        """
        Takes the rooms that have ended, and lets go of their tensors. It works after `close` too.
        """

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until `concluded` has something. False after `timeout` seconds."""

    def wait_async(self, timeout: float | None = None) -> Coroutine[Any, None, bool]:
        """As `wait`, to be awaited."""

    def fileno(self) -> int:
        """
        Readable while `wait` would return at once. Poll it; do not read or close it.
        """

    def open_rooms(self) -> dict[int, kvferry.Awaiting]:
        """What each room is waiting for."""

    def close(self) -> None:
        """Cancels its rooms, and waits until their sources are out of use."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

class RoomReceiver:
    """What both receivers share."""

    def poll(self) -> Poll:
        """This rank's view."""

    def cancel(self, request: int) -> None:
        """The request polls as failed from now on, and settling ends it."""

    def wait(self, timeout: float | None = None) -> bool:
        """
        Blocks until a request has made progress or failed since the last poll. False after `timeout`
        seconds. Other ranks' progress does not end the wait.
        """

    def wait_async(self, timeout: float | None = None) -> Coroutine[Any, None, bool]:
        """As `wait`, to be awaited."""

    def fileno(self) -> int:
        """
        Readable while `wait` would return at once. Poll it; do not read or close it.
        """

    def open_rooms(self) -> dict[int, kvferry.Awaiting]:
        """What each room is waiting for."""

    def close(self) -> None:
        """Cancels its requests, and waits until nothing can write their memory."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

def shard_of(rows: int, tp_size: int, tp_rank: int) -> range:
    """The rows that one rank takes. Rank 0's shard is the largest."""

class EmbeddingSender(RoomSender):
    """
    An encode rank's end. Every rank begins each room and sends the whole item.
    """

    def __init__(self, engine: Engine, bootstrap: str, *, node: str = '', tp_size: int = 1, tp_rank: int = 0, dp_size: int = 1, dp_rank: int = 0, model: str = '') -> None:
        """
        `bootstrap` is the server's URL; it need not be up yet. `model` must equal the receiver's.
        """

    def send(self, room: int, rows: kvferry.Tensor, *, deepstack: kvferry.Tensor | None = None, dtype: kvferry.DType | None = None, ready: Ready | None = None) -> None:
        """
        Hands over a contiguous tensor of (rows, hidden). It is kept alive, and must not change, until
        `concluded` reports the room.

        `deepstack` is (rows, hidden x levels). `dtype` replaces the tensors' own. Nothing is read until
        `ready` is set or, for a CUDA tensor without one, until the current stream's work so far has ended.
        """

class EmbeddingReceiver(RoomReceiver):
    """A prefill rank's end."""

    def __init__(self, engine: Engine, pool: kvferry.Tensor, *, deepstack_pool: kvferry.Tensor | None = None, require_deepstack: bool = True, dtype: kvferry.DType | None = None, tp_size: int = 1, tp_rank: int = 0, shard: bool = True, model: str = '') -> None:
        """
        `pool` is a contiguous tensor of (slots, rows, hidden), where a slot holds an item's largest shard.

        `deepstack_pool` is (slots, rows, hidden x levels); without `require_deepstack`, items may have fewer
        levels or none. `dtype` replaces the pools' own. Without `shard`, every rank gets all rows.
        """

    def stage(self, request: int, items: Iterable[kvferry.EmbeddingItem | tuple[str, int, int]]) -> None:
        """
        Asks for items that succeed or fail together. Every rank stages the same, in the same order.
        """

    def settle(self, agreed: Poll | None = None) -> kvferry.Settled:
        """
        Hands out items and ends requests, by the ranks' reduced poll. A lone rank needs none.
        """

    def rows(self, item: kvferry.LandedItem) -> kvferry.Tensor:
        """A view of this rank's rows of an item, valid until it is released."""

    def deepstack(self, item: kvferry.LandedItem) -> kvferry.Tensor:
        """Likewise its deepstack rows, or None if it has none."""

    def release(self, *items: kvferry.LandedItem | int) -> None:
        """
        Returns the slots of items, or slots by number. Your GPU work on them must have ended.
        """

    def awaiting_release(self) -> list[int]:
        """The slots that were handed out and not yet released."""

    def slots(self) -> kvferry.SlotCounts:
        """How many slots are in each state."""

    def close(self) -> None:
        """
        Cancels its requests, waits until nothing can write the pools, and lets go of them.
        """

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

def heads_of(heads: int, tp_size: int, tp_rank: int) -> range:
    """The KV heads that one rank holds."""

class KvSender(RoomSender):
    """
    A prefill rank's end. Every rank begins each room and sends its own chunks.
    """

    def __init__(self, engine: Engine, bootstrap: str, layout: kvferry.KvLayout, *, node: str = '', dp_size: int = 1, dp_rank: int = 0) -> None:
        """
        `bootstrap` is the server's URL; it need not be up yet. The layout's tensors stay alive until `close`.
        """

    def send(self, room: int, pages: kvferry.Pages | kvferry.Integers, *, layers: int | range | None = None, last: bool = True, ready: Ready | None = None) -> None:
        """
        Hands over pages of some layers, or of all. They must not change until `concluded` reports the room.

        `last` says that this rank has now handed over everything. Nothing is read until `ready` is set or,
        for a CUDA cache without one, until the current stream's work so far has ended.
        """

class KvReceiver(RoomReceiver):
    """
    A decode rank's end. A request's pages are yours again once `settle` ends it.
    """

    def __init__(self, engine: Engine, layout: kvferry.KvLayout) -> None:
        """The layout's tensors stay alive until `close`."""

    def stage(self, id: int, request: kvferry.KvRequest) -> None:
        """
        Asks for a request's pages. Every rank stages the same, in the same order.
        """

    def grant(self, id: int, pages: kvferry.Pages | kvferry.Integers) -> None:
        """Gives its pages to a request that was staged without."""

    def settle(self, agreed: Poll | None = None) -> kvferry.KvSettled:
        """
        Reports landed layers and ends requests, by the TP ranks' reduced poll. A lone rank needs none.
        """

class GroupCompletion:
    """A fan-out under way, which may be awaited."""

    def poll(self) -> kvferry.Outcome | None:
        """The outcome, or None while it is under way."""

    def wait(self, timeout: float | None = None) -> bool:
        """
        True once it has landed; raises if it failed. After `timeout` (False) or Ctrl-C, it carries on.
        """

    def memory_held(self) -> bool:
        """
        True until there is an outcome or, after a failure on a borrowed stream, until that has run.
        """

    def __await__(self) -> Generator[Any, None, None]: ...

class Group:
    """
    The ranks of a node. All make the same collective calls in the same order.

    After a lost rank, a timeout or Ctrl-C in a call, every later call fails: form another.
    """

    def __init__(self, engine: Engine, bootstrap: str, name: str, *, size: int, rank: int, nccl: kvferry.Nccl | None = None, forming_timeout: float = 300.0, timeout: float = 60.0) -> None:
        """
        Returns once all ranks have met at the server. Without `nccl`, bytes cross the engine's own links.
        """

    @property
    def size(self) -> int:
        """How many ranks it has."""

    @property
    def rank(self) -> int:
        """This one."""

    def register_cache(self, name: str, layout: kvferry.KvLayout) -> None:
        """
        Names a cache, in place of any of that name, and keeps its tensors alive.
        """

    def share_of(self, cache: str, request: kvferry.KvRequest) -> kvferry.KvRequest:
        """
        The request with only this rank's share of its pages: stage that, and `replicate` once it has landed.
        """

    def broadcast(self, root: int, source: str, source_blocks: kvferry.Integers, destination: str, destination_blocks: kvferry.Integers, *, layers: int | range | None = None, tag: int = 0) -> GroupCompletion:
        """
        Copies blocks of the root's `source` cache to the other ranks' `destination`. Ranks that give
        different tags are refused.
        """

    def reassemble(self, receiver: EmbeddingReceiver, items: Iterable[kvferry.WholeItem]) -> GroupCompletion:
        """
        Gives every rank all rows of landed items. Release their slots once that has ended.
        """

    def replicate(self, cache: str, request: kvferry.KvRequest, *, layers: int | range | None = None) -> GroupCompletion:
        """
        Gives every rank the others' shares. `request` is the whole one that `share_of` was given.
        """

    def agree(self, poll: Poll) -> Poll:
        """Reduces the ranks' polls, for callers that have no all-reduce."""

    @overload
    def settle(self, receiver: EmbeddingReceiver) -> kvferry.Settled:
        """
        Polls, agrees and settles. A failed request has the same outcome on all ranks.
        """

    @overload
    def settle(self, receiver: KvReceiver) -> kvferry.KvSettled: ...

    def share_gpu_memory(self, tensor: kvferry.Tensor, dtype: kvferry.DType = 'uint8') -> kvferry.SharedGpuMemory:
        """
        Maps every other rank's tensor for this one's GPU, flat and as `dtype`. This rank's entry is `tensor`.
        """

    def close(self) -> None:
        """Waits for the open fan-outs, and leaves. Close all ranks together."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

def gpu_count() -> int:
    """How many GPUs this process sees. Raises UnavailableError for none."""

def allocate_gpu_memory(shape: kvferry.Shape, dtype: kvferry.DType = 'uint8', *, device: int = 0, chunk_bytes: int = 0) -> kvferry.Tensor:
    """
    VMM memory, which other processes can map: a torch tensor for a torch dtype, else a DLPack object.

    It is unmapped with its last view, so GPU work on it must have ended by then.
    """

def allocate_pinned_memory(shape: kvferry.Shape, dtype: kvferry.DType = 'uint8', *, device: int = 0) -> kvferry.Tensor:
    """Host memory that GPUs copy to and from at the full speed of the bus."""

def copy_memory(to: kvferry.Tensor, source: kvferry.Tensor) -> None:
    """
    Copies bytes between contiguous tensors, in host or GPU memory. Your GPU work on them must have ended.
    """

def handle_kinds(tensor: kvferry.Tensor) -> list[kvferry.HandleKind]:
    """
    The ways in which a tensor's GPU memory can be exported, the furthest-reaching first.
    """

class GpuExport:
    """
    Offers a tensor's GPU memory to other processes, and keeps it alive.

    They gain access to every chunk or cudaMalloc block that it touches, for good.
    """

    def __init__(self, tensor: kvferry.Tensor, kind: kvferry.HandleKind | None = None) -> None:
        """By default it takes the furthest-reaching kind of handle."""

    @property
    def kind(self) -> kvferry.HandleKind:
        """The kind of handle."""

    def description(self) -> bytes:
        """
        What `import_gpu_memory` takes. Send it only to those who may have the memory.
        """

    def send_descriptors(self, socket: int | socket.socket, timeout: float = 30.0) -> None:
        """
        Sends its descriptors, if it has any, to a process that is importing at the end of a Unix socket.
        """

    def stale(self) -> bool:
        """Whether part of the memory was freed or remapped since."""

def import_gpu_memory(description: bytes, *, device: int = 0, socket: int | socket.socket | None = None, shape: kvferry.Shape | None = None, dtype: kvferry.DType = 'uint8', timeout: float = 30.0) -> kvferry.Tensor:
    """
    Maps another process's export, flat unless `shape` is given. Only posix_descriptor needs `socket`.
    """
