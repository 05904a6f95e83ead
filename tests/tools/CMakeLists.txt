kvferry_test(tools VERBS
  SOURCES command_test.cpp fixtures.cpp handoff_test.cpp kit_test.cpp safetensors_test.cpp
  LIBRARIES kvferry_kit nlohmann_json::nlohmann_json)
target_compile_definitions(test_tools PRIVATE
  KVFERRY_COMMAND="$<TARGET_FILE:kvferry_command>"
  KVFERRY_EXAMPLE="${PROJECT_SOURCE_DIR}/examples/dinov2-small.safetensors")
add_dependencies(test_tools kvferry_command)
