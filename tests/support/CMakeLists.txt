kvferry_test(support SOURCES support_test.cpp LIBRARIES kvferry_support)
