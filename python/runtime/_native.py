"""Python finds the compiled module of this name first, so this runs only where it is missing.

It also lets tools that read source alone, such as import-linter, see the module.
"""

import sysconfig

raise ImportError(
    f"the native core is not built for {sysconfig.get_config_var('SOABI')};"
    " install hybrid-runtime with this Python's pip"
)
