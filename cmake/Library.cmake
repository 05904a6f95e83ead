# The shared library: every layer's objects behind the API.
get_property(layers GLOBAL PROPERTY kvferry_layers)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)

add_library(kvferry SHARED ${objects})
add_library(kvferry::kvferry ALIAS kvferry)
target_link_libraries(kvferry PRIVATE ${layers})
target_include_directories(kvferry PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(kvferry PUBLIC cxx_std_20)
