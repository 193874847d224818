if meson.version().version_compare('>=1.3')
  py = import('python').find_installation(pure: false)

  py.extension_module(
    '_native',
    files(
      'native/arguments.c',
      'native/broker.c',
      'native/call.c',
      'native/client.c',
      'native/dlpack.c',
      'native/element.c',
      'native/errors.c',
      'native/gather.c',
      'native/gpu.c',
      'native/iterator.c',
      'native/lease.c',
      'native/lock.c',
      'native/module.c',
      'native/object.c',
      'native/private_copy.c',
      'native/resource.c',
      'native/scalar.c',
      'native/snapshot.c',
      'native/source.c',
      'native/spec.c',
      'native/table.c',
      'native/tensor.c',
      'native/wait_set.c',
    ),
    dependencies: [tstage_static_dep, cc.find_library('m')],
    # Keeps the library's symbols private: calls are direct, and a libtstage.so that the process
    # has loaded for another purpose cannot stand in for half of them.
    link_args: '-Wl,--exclude-libs,ALL',
    limited_api: '3.11',
    subdir: 'tstage',
    install: true,
  )
else
  error('The Python package needs meson 1.3 or later, which "pip install ." fetches by itself')
endif

py.install_sources(
  'tstage/__init__.py',
  'tstage/_broker.py',
  'tstage/_client.py',
  'tstage/_default_client.py',
  'tstage/_definition.py',
  'tstage/_errors.py',
  'tstage/_event_loop.py',
  'tstage/_interop.py',
  'tstage/_native.pyi',
  'tstage/_objects.py',
  'tstage/_packing.py',
  'tstage/_shared_list.py',
  'tstage/_snapshot.py',
  'tstage/_waiting.py',
  'tstage/py.typed',
  subdir: 'tstage',
)

py.install_sources(
  'tstage/torch/__init__.py',
  'tstage/torch/_attach.py',
  'tstage/torch/_budget.py',
  'tstage/torch/_epochs.py',
  'tstage/torch/_failure.py',
  'tstage/torch/_figures.py',
  'tstage/torch/_generators.py',
  'tstage/torch/_holdings.py',
  'tstage/torch/_indices.py',
  'tstage/torch/_inline.py',
  'tstage/torch/_internals.py',
  'tstage/torch/_lightning.py',
  'tstage/torch/_loader.py',
  'tstage/torch/_parcel.py',
  'tstage/torch/_pinning.py',
  'tstage/torch/_pool.py',
  'tstage/torch/_reader.py',
  'tstage/torch/_repeats.py',
  'tstage/torch/_saved_state.py',
  'tstage/torch/_schedule.py',
  'tstage/torch/_scheduler.py',
  'tstage/torch/_session.py',
  'tstage/torch/_share.py',
  'tstage/torch/_shared_collate.py',
  'tstage/torch/_shared_loader.py',
  'tstage/torch/_stacking.py',
  'tstage/torch/_stateful.py',
  'tstage/torch/_tensors.py',
  'tstage/torch/_transport.py',
  'tstage/torch/_worker.py',
  subdir: 'tstage/torch',
)

# tstage.Broker runs this copy. Where the one on PATH ends up depends on how pip was called.
custom_target(
  'packaged-tstaged',
  input: tstaged,
  output: 'tstaged',
  command: ['cp', '@INPUT@', '@OUTPUT@'],
  install: true,
  install_dir: py.get_install_dir() / 'tstage',
  install_tag: 'python-runtime',
)
