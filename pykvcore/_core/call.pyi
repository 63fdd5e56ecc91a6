from typing_extensions import disjoint_base

# Its methods are C-level, for the other compiled modules.
@disjoint_base
class Call: ...
