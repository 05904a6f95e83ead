kvferry_test(transport VERBS SOURCES cursor_test.cpp link_test.cpp LIBRARIES kvferry_transport)

add_subdirectory(verbs)
add_subdirectory(cuda)
