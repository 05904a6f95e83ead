kvferry_layer(engine USES support control transport bootstrap
  SOURCES core.cpp embedding.cpp engine.cpp gpu_ready.cpp kv.cpp peer.cpp ready.cpp receiving_side.cpp room.cpp
          room_side.cpp sending_side.cpp)
set_source_files_properties(engine.cpp PROPERTIES COMPILE_DEFINITIONS KVFERRY_VERSION="${PROJECT_VERSION}")
