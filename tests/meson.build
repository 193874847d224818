subdir('bench')
subdir('crash')
subdir('integration')
subdir('unit')
