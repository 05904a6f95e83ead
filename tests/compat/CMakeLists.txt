enable_language(C)
add_executable(test_c_abi c_abi_test.c)
target_link_libraries(test_c_abi PRIVATE tokenspeed_transfer_engine Threads::Threads)
set_target_properties(test_c_abi PROPERTIES C_STANDARD 11)
# It takes the transport from the environment, and ignores the harness's arguments.
set_property(GLOBAL APPEND PROPERTY kvferry_verbs_tests test_c_abi)

add_test(NAME c_abi COMMAND test_c_abi)
add_test(NAME c_abi_tcp COMMAND ${CMAKE_COMMAND} -E env MC_FORCE_TCP=1 $<TARGET_FILE:test_c_abi>)
add_test(NAME c_abi_exports COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/exports_test.sh
  $<TARGET_FILE:tokenspeed_transfer_engine> ${PROJECT_SOURCE_DIR}/compat/tokenspeed_transfer_engine.h)
set_tests_properties(c_abi c_abi_tcp PROPERTIES TIMEOUT 300)
