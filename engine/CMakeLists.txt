kvferry_layer(engine USES support control transport bootstrap
  SOURCES address_engine.cpp core.cpp embedding.cpp engine.cpp gpu_ready.cpp kv.cpp mooncake_settings.cpp peer.cpp
          ready.cpp receiving_side.cpp room.cpp room_side.cpp sending_side.cpp
  LIBRARIES Boost::headers)
set_source_files_properties(engine.cpp PROPERTIES COMPILE_DEFINITIONS KVFERRY_VERSION="${PROJECT_VERSION}")
target_sources(kvferry_engine PRIVATE
  fanout/group.cpp fanout/host.cpp fanout/mesh.cpp fanout/nccl.cpp fanout/packing.cpp fanout/sharing.cpp)
