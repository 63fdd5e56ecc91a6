from typing import final

# It is C-level, for the module of KVCache.
@final
class Store: ...
