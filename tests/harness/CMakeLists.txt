set(harness ${PROJECT_SOURCE_DIR}/tools/harness/with-rdma)

add_test(NAME harness COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/with_rdma_test.sh ${harness})

get_property(programs GLOBAL PROPERTY kvferry_verbs_tests)
list(TRANSFORM programs REPLACE ".+" "$<TARGET_FILE:\\0>")
add_test(NAME verbs_on_device COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/verbs_test.sh ${harness} ${programs})

# The time limit leaves room for fetching the kernel, and lets the harness's own limit speak first.
set_tests_properties(harness verbs_on_device PROPERTIES
  LABELS harness SKIP_RETURN_CODE 77 TIMEOUT 2400 RUN_SERIAL ON)
