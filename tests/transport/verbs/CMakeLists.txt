kvferry_test(verbs VERBS
  SOURCES device_test.cpp fabric_test.cpp fake_verbs.cpp fake_wire.cpp lane_test.cpp packing_test.cpp rig.cpp
          rings_test.cpp routing_test.cpp
  LIBRARIES kvferry_transport)
