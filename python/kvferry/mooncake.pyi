"""A drop-in for mooncake.engine. Failures are return values, and each is logged with its cause."""

import enum
from collections.abc import Iterable
from typing import SupportsIndex, TypeAlias

_Numbers: TypeAlias = Iterable[SupportsIndex]

class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1

Read: TransferOpcode
Write: TransferOpcode

class TransferEngine:
    def __init__(self) -> None: ...
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int: ...
    def get_rpc_port(self) -> int: ...
    def get_engine(self) -> None:
        """None, which makes Mooncake's store start an engine of its own."""
    def send_probe(self, peer_server_name: str) -> int: ...
    def get_first_buffer_address(self, segment_name: str) -> int: ...
    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int: ...
    def batch_register_memory(
        self, buffer_addresses: _Numbers, capacities: _Numbers, location: str = "*"
    ) -> int: ...
    def unregister_memory(self, buffer_addr: int) -> int: ...
    def batch_unregister_memory(self, buffer_addresses: _Numbers) -> int: ...
    def allocate_managed_buffer(self, length: int) -> int: ...
    def free_managed_buffer(self, buffer_addr: int, length: int) -> int: ...
    def write_bytes_to_buffer(self, dest_address: int, data: bytes, length: int) -> int: ...
    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes: ...
    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int: ...
    transfer_sync_read = transfer_sync_write
    transfer_submit_write = transfer_sync_write
    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: _Numbers,
        peer_buffer_addresses: _Numbers,
        lengths: _Numbers,
        transport_hint: str = "",
    ) -> int: ...
    batch_transfer_sync_read = batch_transfer_sync_write
    batch_transfer_async_write = batch_transfer_sync_write
    batch_transfer_async_read = batch_transfer_sync_write
    batch_transfer_sync_write_arrays = batch_transfer_sync_write
    batch_transfer_sync_read_arrays = batch_transfer_sync_write
    batch_transfer_async_write_arrays = batch_transfer_sync_write
    batch_transfer_async_read_arrays = batch_transfer_sync_write
    def batch_transfer_sync_write_pages(
        self,
        target_hostname: str,
        src_pages: _Numbers,
        dst_pages: _Numbers,
        fields: Iterable[_Numbers],
        max_batch_size: int = 0,
        transport_hint: str = "",
    ) -> int: ...
    batch_transfer_sync_read_pages = batch_transfer_sync_write_pages
    def transfer_check_status(self, batch_id: int) -> int:
        """1 is done, 0 running, -1 failed and -2 timed out."""
    def get_batch_transfer_status(self, batch_ids: _Numbers) -> int:
        """Blocks until all have ended."""
