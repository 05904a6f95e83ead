kvferry_layer(bootstrap
  USES support
  SOURCES directory.cpp http_client.cpp http_server.cpp locator.cpp meet.cpp meetings.cpp protocol.cpp
          publisher.cpp routes.cpp server.cpp service.cpp url.cpp watchers.cpp
  LIBRARIES Boost::headers nlohmann_json::nlohmann_json)

# Asio uses atomic fences, and g++ warns that TSan cannot see them.
if(KVFERRY_SANITIZE MATCHES "thread" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(http_client.cpp http_server.cpp PROPERTIES COMPILE_OPTIONS -Wno-tsan)
endif()
