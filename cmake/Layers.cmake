# kvferry_layer(NAME [USES layer...] SOURCES file... [LIBRARIES library...])
#
# Makes the current folder the static library kvferry_NAME. Headers are included as "NAME/file.hpp" through
# a link in the build tree, so a layer can see only the API, itself and the layers that it USES.
function(kvferry_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "USES;SOURCES;LIBRARIES")
  set(view ${PROJECT_BINARY_DIR}/layers/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${name} SYMBOLIC)
  list(TRANSFORM layer_USES PREPEND kvferry_)

  add_library(kvferry_${name} STATIC ${layer_SOURCES})
  target_include_directories(kvferry_${name} PUBLIC ${view})
  target_link_libraries(kvferry_${name}
    PUBLIC kvferry_api fmt::fmt Threads::Threads ${layer_USES}
    PRIVATE ${layer_LIBRARIES})
  set_property(GLOBAL APPEND PROPERTY kvferry_layers kvferry_${name})
endfunction()
