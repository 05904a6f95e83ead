"""Answers a question about a picture with encode, prefill and decode in separate processes.

Run it with: torchrun --standalone --nproc-per-node 5 main.py. The first rank encodes, the last decodes, and
the three between prefill. It fails unless the tokens equal those of a single process.
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from model import DTYPE, NAME, Model

import kvferry

# A router would give these to the stages with each request.
REQUEST, IMAGE_ROOM, KV_ROOM = 1, 101, 102
PAGE_TOKENS = 16


class PagedCache:
    """A pool of KV pages, of which the prompt has a random few, and a row for the first token."""

    def __init__(self, model: Model, tp_size: int = 1, tp_rank: int = 0) -> None:
        self.heads = kvferry.heads_of(model.heads, tp_size, tp_rank)
        tokens = torch.arange(len(model.prompt))
        needed = -(-len(tokens) // PAGE_TOKENS)
        self.pages = torch.randperm(4 * needed)[:needed]
        self.places = (self.pages[tokens // PAGE_TOKENS], tokens % PAGE_TOKENS)
        shape = (model.layers, 2, 4 * needed, PAGE_TOKENS, len(self.heads), model.head_size)
        self.pool = zeros(shape, model.device)
        self.first_token = torch.zeros((1, 1), dtype=torch.int64)
        self.layout = kvferry.KvLayout(
            kvferry.KvPart(self.pool, "layer kv page token head dim", heads=model.heads),
            extras={"first_token": kvferry.KvPart(self.first_token, "page dim")},
            model=NAME,
            tp_size=tp_size,
            tp_rank=tp_rank,
        )

    def store(self, layer: int, kv: torch.Tensor) -> None:
        self.pool[layer][:, self.places[0], self.places[1]] = kv[:, :, self.heads]

    def load(self) -> torch.Tensor:
        return self.pool[:, :, self.places[0], self.places[1]]


def zeros(shape: tuple[int, ...], device: str) -> torch.Tensor:
    """Filled by the time that it returns, so kvferry may write it."""
    return torch.zeros(shape, dtype=DTYPE).to(device)


def say(text: str) -> None:
    sys.stdout.write(text + "\n")  # In one piece, because the ranks share a terminal.
    sys.stdout.flush()


def finish(sender: kvferry.RoomSender) -> str:
    sender.wait()
    (room,) = sender.concluded()
    room.outcome.check()
    return room.transport


def encode(engine: kvferry.Engine, url: str, model: Model) -> None:
    sender = kvferry.EmbeddingSender(engine, url, node="encode", model=NAME)
    sender.begin(IMAGE_ROOM)
    sender.send(IMAGE_ROOM, model.encode())
    say(f"encode: sent {model.image_rows} rows of {model.hidden} over {finish(sender)}")


def receive_image(engine: kvferry.Engine, url: str, model: Model, ranks: dist.ProcessGroup) -> torch.Tensor:
    """Takes this rank's shard of the rows, and then the rest from the other prefill ranks."""
    size, rank = ranks.size(), ranks.rank()
    pool = zeros((2, len(kvferry.shard_of(model.image_rows, size, 0)), model.hidden), model.device)
    receiver = kvferry.EmbeddingReceiver(engine, pool, tp_size=size, tp_rank=rank, model=NAME)
    receiver.stage(REQUEST, [kvferry.EmbeddingItem(url, IMAGE_ROOM, model.image_rows)])
    while True:  # A scheduler would do this once a step.
        receiver.wait(0.1)
        poll = receiver.poll()
        dist.all_reduce(torch.from_dlpack(poll), dist.ReduceOp.MIN, ranks)
        items, ended = receiver.settle(poll)
        if ended:
            break
    ended[0].outcome.check()
    say(f"prefill {rank}: got rows {items[0].row_start} to {items[0].row_start + items[0].row_count - 1}")

    image = zeros((model.image_rows, model.hidden), model.device)
    with kvferry.Group(engine, url, "prefill", size=size, rank=rank) as group:
        group.reassemble(receiver, [kvferry.WholeItem(items[0], image)]).wait()
    receiver.release(*items)
    return image


def prefill(engine: kvferry.Engine, url: str, model: Model, ranks: dist.ProcessGroup) -> None:
    """Every rank runs the whole model, but keeps and sends only its own KV heads, as a TP rank would."""
    cache = PagedCache(model, ranks.size(), ranks.rank())
    sender = kvferry.KvSender(engine, url, cache.layout, node="prefill")
    sender.begin(KV_ROOM)

    def send_layer(layer: int, kv: torch.Tensor) -> None:
        cache.store(layer, kv)
        sender.send(
            KV_ROOM, kvferry.Pages(cache.pages, end_token=len(model.prompt)), layers=layer, last=False
        )

    cache.first_token[0] = model.prefill(receive_image(engine, url, model, ranks), send_layer)
    sender.send(KV_ROOM, kvferry.Pages(extras={"first_token": [0]}))
    say(f"prefill {ranks.rank()}: sent KV heads {list(cache.heads)} over {finish(sender)}")


def decode(engine: kvferry.Engine, url: str, model: Model, most: int) -> None:
    cache = PagedCache(model)
    receiver = kvferry.KvReceiver(engine, cache.layout)
    pages = kvferry.Pages(cache.pages, extras={"first_token": [0]})
    receiver.stage(REQUEST, kvferry.KvRequest(url, KV_ROOM, len(model.prompt), pages))
    steps = 0
    while True:
        receiver.wait()
        landed, ended = receiver.settle()
        steps += len(landed)
        if ended:
            break
    ended[0].outcome.check()
    say(f"decode: got {model.layers} layers of {len(model.prompt)} tokens, in {steps} steps")

    tokens = model.decode(cache.load(), int(cache.first_token), most)
    say(f"decode: {model.processor.decode(tokens, skip_special_tokens=True).strip()!r}")
    if tokens != (alone := model.generate_alone(most)):
        sys.exit(f"the tokens were {tokens}, but a single process gives {alone}")
    say(f"decode: all {len(tokens)} tokens equal those of a single process")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="default: scikit-image's photograph of a cat")
    parser.add_argument("--question", default="What is in this picture?")
    parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be positive")
    if arguments.picture is not None and not arguments.picture.is_file():
        parser.error(f"there is no file {arguments.picture}")

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    if size < 3:
        parser.error("it takes at least three ranks")
    prefill_ranks = dist.new_group(list(range(1, size - 1)))
    transformers.logging.disable_progress_bar()
    model = Model(arguments.picture, arguments.question, arguments.device)
    server = kvferry.BootstrapServer("127.0.0.1:0") if rank == 0 else None
    urls = [server.url if server else ""]
    dist.broadcast_object_list(urls)
    dist.barrier()  # So that no room's deadline runs while a rank still loads the model.

    with kvferry.Engine(transport=arguments.transport) as engine, torch.inference_mode():
        if rank == 0:
            encode(engine, urls[0], model)
        elif rank < size - 1:
            prefill(engine, urls[0], model, prefill_ranks)
        else:
            decode(engine, urls[0], model, arguments.tokens)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
