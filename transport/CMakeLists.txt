kvferry_layer(transport USES support
  SOURCES cursor.cpp event.cpp extent.cpp reactor.cpp registry.cpp spin.cpp
  LIBRARIES Boost::headers nlohmann_json::nlohmann_json)

add_subdirectory(verbs)
add_subdirectory(cuda)
