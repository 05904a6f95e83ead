add_library(kvferry_tools_testing STATIC fixtures.cpp)
target_link_libraries(kvferry_tools_testing PUBLIC kvferry_testing kvferry_kit nlohmann_json::nlohmann_json)
target_compile_definitions(kvferry_tools_testing PUBLIC
  KVFERRY_COMMAND="$<TARGET_FILE:kvferry_command>"
  KVFERRY_EXAMPLE="${PROJECT_SOURCE_DIR}/examples/dinov2-small.safetensors")
add_dependencies(kvferry_tools_testing kvferry_command)

kvferry_test(tools VERBS SOURCES command_test.cpp handoff_test.cpp kit_test.cpp safetensors_test.cpp
  LIBRARIES kvferry_tools_testing)
kvferry_gpu_test(cuda_tools SOURCES gpu_test.cpp LIBRARIES kvferry_tools_testing)
if(TARGET kvferry_nccl_double)
  add_dependencies(test_cuda_tools kvferry_nccl_double)
endif()
