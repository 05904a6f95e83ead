kvferry_layer(transport USES support
  SOURCES connector.cpp copy.cpp cursor.cpp enroll.cpp event.cpp extent.cpp frame_reader.cpp frame_writer.cpp
          hub.cpp link.cpp link_direct.cpp link_gpu.cpp listener.cpp packer.cpp parts.cpp reactor.cpp registry.cpp
          remote_keys.cpp routing.cpp spin.cpp stream_lane.cpp
          shm/mapped_loans.cpp shm/ring_pipe.cpp shm/shared_file.cpp tcp/socket_pipe.cpp
  LIBRARIES Boost::headers nlohmann_json::nlohmann_json PkgConfig::hwloc)
# Boost 1.74 does not know that clang has standard coroutines.
set_source_files_properties(connector.cpp PROPERTIES
  COMPILE_DEFINITIONS "BOOST_ASIO_HAS_CO_AWAIT;BOOST_ASIO_HAS_STD_COROUTINE")

add_subdirectory(verbs)
add_subdirectory(cuda)
