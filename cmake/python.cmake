# Finds Python, and the Python packages whose headers we build with.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
function(find_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()
find_python_package(JAXLIB_DIR jaxlib)
find_python_package(NANOBIND_DIR nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${NANOBIND_DIR}/cmake")
