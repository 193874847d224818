numa_dep = dependency('numa')
dl_dep = cc.find_library('dl', static: false) # part of the C library only from glibc 2.34

device_sources = files(
  'cuda.c',
  'cuda_capture.c',
  'cuda_memory.c',
  'cuda_work.c',
  'device.c',
  'gpu_name.c',
  'gpu_node.c',
  'topology.c',
)
device_includes = include_directories('include')
device_lib = static_library(
  'device',
  device_sources,
  dependencies: [dl_dep, threads_dep],
  include_directories: device_includes,
  gnu_symbol_visibility: 'hidden',
  pic: true,
)
device_dep = declare_dependency(link_with: device_lib, include_directories: device_includes)

# Only the broker places pages, so only the broker links libnuma.
device_pages_dep = declare_dependency(
  link_with: static_library(
    'device_pages',
    'pages.c',
    dependencies: [device_dep, numa_dep],
  ),
  dependencies: [device_dep, numa_dep],
)
