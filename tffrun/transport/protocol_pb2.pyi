from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BlobRef(_message.Message):
    __slots__ = ("digest", "size", "crc32")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    size: int
    crc32: int
    def __init__(self, digest: _Optional[bytes] = ..., size: _Optional[int] = ..., crc32: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "inline", "blob")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    inline: bytes
    blob: BlobRef
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., inline: _Optional[bytes] = ..., blob: _Optional[_Union[BlobRef, _Mapping]] = ...) -> None: ...

class SparseTensor(_message.Message):
    __slots__ = ("shape", "places", "entries")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    places: _containers.RepeatedScalarFieldContainer[int]
    entries: Tensor
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., places: _Optional[_Iterable[int]] = ..., entries: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Claims(_message.Message):
    __slots__ = ("name", "run", "round", "purpose")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    name: str
    run: str
    round: int
    purpose: str
    def __init__(self, name: _Optional[str] = ..., run: _Optional[str] = ..., round: _Optional[int] = ..., purpose: _Optional[str] = ...) -> None: ...

class Masking(_message.Message):
    __slots__ = ("site", "round", "totals")
    SITE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    site: str
    round: bytes
    totals: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, site: _Optional[str] = ..., round: _Optional[bytes] = ..., totals: _Optional[_Iterable[int]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("site", "key", "task", "inputs", "signature")
    SITE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    site: str
    key: bytes
    task: bytes
    inputs: bytes
    signature: bytes
    def __init__(self, site: _Optional[str] = ..., key: _Optional[bytes] = ..., task: _Optional[bytes] = ..., inputs: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Sum(_message.Message):
    __slots__ = ("offers", "steps", "wants_share", "wants_seal", "claims")
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    WANTS_SHARE_FIELD_NUMBER: _ClassVar[int]
    WANTS_SEAL_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    steps: _containers.RepeatedScalarFieldContainer[int]
    wants_share: bool
    wants_seal: bool
    claims: Claims
    def __init__(self, offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ..., steps: _Optional[_Iterable[int]] = ..., wants_share: bool = ..., wants_seal: bool = ..., claims: _Optional[_Union[Claims, _Mapping]] = ...) -> None: ...

class Recipe(_message.Message):
    __slots__ = ("graph", "constants")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    graph: BlobRef
    constants: _containers.RepeatedCompositeFieldContainer[Tensor]
    def __init__(self, graph: _Optional[_Union[BlobRef, _Mapping]] = ..., constants: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("recipe", "parts")
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    recipe: BlobRef
    parts: _containers.RepeatedCompositeFieldContainer[BlobRef]
    def __init__(self, recipe: _Optional[_Union[BlobRef, _Mapping]] = ..., parts: _Optional[_Iterable[_Union[BlobRef, _Mapping]]] = ...) -> None: ...

class ResidentDataset(_message.Message):
    __slots__ = ("client_id", "transforms", "name", "is_kept", "selection", "digest")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    TRANSFORMS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_KEPT_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    client_id: str
    transforms: _containers.RepeatedCompositeFieldContainer[BlobRef]
    name: bytes
    is_kept: bool
    selection: str
    digest: str
    def __init__(self, client_id: _Optional[str] = ..., transforms: _Optional[_Iterable[_Union[BlobRef, _Mapping]]] = ..., name: _Optional[bytes] = ..., is_kept: bool = ..., selection: _Optional[str] = ..., digest: _Optional[str] = ...) -> None: ...

class KeptTensor(_message.Message):
    __slots__ = ("client_id", "store", "round", "oldest", "name", "index", "first")
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    client_id: str
    store: str
    round: int
    oldest: int
    name: str
    index: int
    first: Tensor
    def __init__(self, client_id: _Optional[str] = ..., store: _Optional[str] = ..., round: _Optional[int] = ..., oldest: _Optional[int] = ..., name: _Optional[str] = ..., index: _Optional[int] = ..., first: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("tensor", "dataset", "resident", "kept", "sparse")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    dataset: Dataset
    resident: ResidentDataset
    kept: KeptTensor
    sparse: SparseTensor
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ..., dataset: _Optional[_Union[Dataset, _Mapping]] = ..., resident: _Optional[_Union[ResidentDataset, _Mapping]] = ..., kept: _Optional[_Union[KeptTensor, _Mapping]] = ..., sparse: _Optional[_Union[SparseTensor, _Mapping]] = ...) -> None: ...

class Routine(_message.Message):
    __slots__ = ("graph", "inputs")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    graph: BlobRef
    inputs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, graph: _Optional[_Union[BlobRef, _Mapping]] = ..., inputs: _Optional[_Iterable[int]] = ...) -> None: ...

class Client(_message.Message):
    __slots__ = ("index", "values")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    index: int
    values: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, index: _Optional[int] = ..., values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Outlook(_message.Message):
    __slots__ = ("clients", "steps", "batch_sizes")
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZES_FIELD_NUMBER: _ClassVar[int]
    clients: int
    steps: int
    batch_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, clients: _Optional[int] = ..., steps: _Optional[int] = ..., batch_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("work", "zero", "fold", "num_results", "shared", "clients", "rewrites", "one_at_a_time", "key", "kept", "engine", "outlook", "enclosed", "driver", "claims", "masking")
    class Engine(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        TENSORFLOW: _ClassVar[Shard.Engine]
        AUTO: _ClassVar[Shard.Engine]
        IF_POSSIBLE: _ClassVar[Shard.Engine]
        COMPILED: _ClassVar[Shard.Engine]
    TENSORFLOW: Shard.Engine
    AUTO: Shard.Engine
    IF_POSSIBLE: Shard.Engine
    COMPILED: Shard.Engine
    WORK_FIELD_NUMBER: _ClassVar[int]
    ZERO_FIELD_NUMBER: _ClassVar[int]
    FOLD_FIELD_NUMBER: _ClassVar[int]
    NUM_RESULTS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    REWRITES_FIELD_NUMBER: _ClassVar[int]
    ONE_AT_A_TIME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    OUTLOOK_FIELD_NUMBER: _ClassVar[int]
    ENCLOSED_FIELD_NUMBER: _ClassVar[int]
    DRIVER_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    work: Routine
    zero: Routine
    fold: Routine
    num_results: int
    shared: _containers.RepeatedCompositeFieldContainer[Value]
    clients: _containers.RepeatedCompositeFieldContainer[Client]
    rewrites: bool
    one_at_a_time: bool
    key: bytes
    kept: _containers.RepeatedScalarFieldContainer[int]
    engine: Shard.Engine
    outlook: Outlook
    enclosed: _containers.RepeatedScalarFieldContainer[bytes]
    driver: bytes
    claims: Claims
    masking: Masking
    def __init__(self, work: _Optional[_Union[Routine, _Mapping]] = ..., zero: _Optional[_Union[Routine, _Mapping]] = ..., fold: _Optional[_Union[Routine, _Mapping]] = ..., num_results: _Optional[int] = ..., shared: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., clients: _Optional[_Iterable[_Union[Client, _Mapping]]] = ..., rewrites: bool = ..., one_at_a_time: bool = ..., key: _Optional[bytes] = ..., kept: _Optional[_Iterable[int]] = ..., engine: _Optional[_Union[Shard.Engine, str]] = ..., outlook: _Optional[_Union[Outlook, _Mapping]] = ..., enclosed: _Optional[_Iterable[bytes]] = ..., driver: _Optional[bytes] = ..., claims: _Optional[_Union[Claims, _Mapping]] = ..., masking: _Optional[_Union[Masking, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("need", "progress", "results", "done", "failure")
    class Need(_message.Message):
        __slots__ = ("digests",)
        DIGESTS_FIELD_NUMBER: _ClassVar[int]
        digests: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, digests: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Progress(_message.Message):
        __slots__ = ("finished",)
        FINISHED_FIELD_NUMBER: _ClassVar[int]
        finished: int
        def __init__(self, finished: _Optional[int] = ...) -> None: ...
    class Spent(_message.Message):
        __slots__ = ("data", "compiling", "computing")
        DATA_FIELD_NUMBER: _ClassVar[int]
        COMPILING_FIELD_NUMBER: _ClassVar[int]
        COMPUTING_FIELD_NUMBER: _ClassVar[int]
        data: float
        compiling: float
        computing: float
        def __init__(self, data: _Optional[float] = ..., compiling: _Optional[float] = ..., computing: _Optional[float] = ...) -> None: ...
    class Values(_message.Message):
        __slots__ = ("values", "blobs", "fallbacks", "compiled", "why", "spent", "offer")
        VALUES_FIELD_NUMBER: _ClassVar[int]
        BLOBS_FIELD_NUMBER: _ClassVar[int]
        FALLBACKS_FIELD_NUMBER: _ClassVar[int]
        COMPILED_FIELD_NUMBER: _ClassVar[int]
        WHY_FIELD_NUMBER: _ClassVar[int]
        SPENT_FIELD_NUMBER: _ClassVar[int]
        OFFER_FIELD_NUMBER: _ClassVar[int]
        values: _containers.RepeatedCompositeFieldContainer[Value]
        blobs: _containers.RepeatedCompositeFieldContainer[BlobRef]
        fallbacks: _containers.RepeatedScalarFieldContainer[str]
        compiled: int
        why: str
        spent: Reply.Spent
        offer: Offer
        def __init__(self, values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., blobs: _Optional[_Iterable[_Union[BlobRef, _Mapping]]] = ..., fallbacks: _Optional[_Iterable[str]] = ..., compiled: _Optional[int] = ..., why: _Optional[str] = ..., spent: _Optional[_Union[Reply.Spent, _Mapping]] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ...) -> None: ...
    class Failure(_message.Message):
        __slots__ = ("client", "message")
        CLIENT_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        client: int
        message: str
        def __init__(self, client: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    NEED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    need: Reply.Need
    progress: Reply.Progress
    results: Reply.Values
    done: Reply.Values
    failure: Reply.Failure
    def __init__(self, need: _Optional[_Union[Reply.Need, _Mapping]] = ..., progress: _Optional[_Union[Reply.Progress, _Mapping]] = ..., results: _Optional[_Union[Reply.Values, _Mapping]] = ..., done: _Optional[_Union[Reply.Values, _Mapping]] = ..., failure: _Optional[_Union[Reply.Failure, _Mapping]] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("tffrun_version", "tensorflow_version", "python_version", "devices", "slots", "running_shards", "running_clients", "finished_clients", "cache_bytes", "cache_budget", "columns", "resident_clients", "engine", "why", "is_guarded", "records_digest", "min_count", "takes_models", "min_sites", "has_budget")
    class Column(_message.Message):
        __slots__ = ("name", "dtype", "shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: int
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    class ResidentClient(_message.Message):
        __slots__ = ("id", "size")
        ID_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        id: str
        size: int
        def __init__(self, id: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...
    TFFRUN_VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSORFLOW_VERSION_FIELD_NUMBER: _ClassVar[int]
    PYTHON_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_SHARDS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_CLIENTS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    WHY_FIELD_NUMBER: _ClassVar[int]
    IS_GUARDED_FIELD_NUMBER: _ClassVar[int]
    RECORDS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    TAKES_MODELS_FIELD_NUMBER: _ClassVar[int]
    MIN_SITES_FIELD_NUMBER: _ClassVar[int]
    HAS_BUDGET_FIELD_NUMBER: _ClassVar[int]
    tffrun_version: str
    tensorflow_version: str
    python_version: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    slots: int
    running_shards: int
    running_clients: int
    finished_clients: int
    cache_bytes: int
    cache_budget: int
    columns: _containers.RepeatedCompositeFieldContainer[Description.Column]
    resident_clients: _containers.RepeatedCompositeFieldContainer[Description.ResidentClient]
    engine: str
    why: str
    is_guarded: bool
    records_digest: str
    min_count: int
    takes_models: bool
    min_sites: int
    has_budget: bool
    def __init__(self, tffrun_version: _Optional[str] = ..., tensorflow_version: _Optional[str] = ..., python_version: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ..., slots: _Optional[int] = ..., running_shards: _Optional[int] = ..., running_clients: _Optional[int] = ..., finished_clients: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., cache_budget: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Description.Column, _Mapping]]] = ..., resident_clients: _Optional[_Iterable[_Union[Description.ResidentClient, _Mapping]]] = ..., engine: _Optional[str] = ..., why: _Optional[str] = ..., is_guarded: bool = ..., records_digest: _Optional[str] = ..., min_count: _Optional[int] = ..., takes_models: bool = ..., min_sites: _Optional[int] = ..., has_budget: bool = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("selection", "question", "pooled", "claims", "wants_outline", "outline", "masking")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    WANTS_OUTLINE_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    selection: str
    question: str
    pooled: str
    claims: Claims
    wants_outline: bool
    outline: str
    masking: Masking
    def __init__(self, selection: _Optional[str] = ..., question: _Optional[str] = ..., pooled: _Optional[str] = ..., claims: _Optional[_Union[Claims, _Mapping]] = ..., wants_outline: bool = ..., outline: _Optional[str] = ..., masking: _Optional[_Union[Masking, _Mapping]] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("files", "scoring", "claims")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: BlobRef
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[BlobRef, _Mapping]] = ...) -> None: ...
    FILES_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    files: _containers.MessageMap[str, BlobRef]
    scoring: str
    claims: Claims
    def __init__(self, files: _Optional[_Mapping[str, BlobRef]] = ..., scoring: _Optional[str] = ..., claims: _Optional[_Union[Claims, _Mapping]] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("content", "offer", "share", "seal_parts")
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    SEAL_PARTS_FIELD_NUMBER: _ClassVar[int]
    content: str
    offer: Offer
    share: BlobRef
    seal_parts: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, content: _Optional[str] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., share: _Optional[_Union[BlobRef, _Mapping]] = ..., seal_parts: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("name", "process")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    name: str
    process: bytes
    def __init__(self, name: _Optional[str] = ..., process: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("name", "patience", "refusal", "is_final")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    patience: float
    refusal: str
    is_final: bool
    def __init__(self, name: _Optional[str] = ..., patience: _Optional[float] = ..., refusal: _Optional[str] = ..., is_final: bool = ...) -> None: ...

class Ring(_message.Message):
    __slots__ = ("method", "ticket")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    method: str
    ticket: bytes
    def __init__(self, method: _Optional[str] = ..., ticket: _Optional[bytes] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    def __init__(self, ticket: _Optional[bytes] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("code", "details")
    CODE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    code: int
    details: str
    def __init__(self, code: _Optional[int] = ..., details: _Optional[str] = ...) -> None: ...

class Card(_message.Message):
    __slots__ = ("token_hint", "name", "fingerprint", "issuer", "has_ca", "roster", "authorities", "is_custom")
    class RosterEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOKEN_HINT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ISSUER_FIELD_NUMBER: _ClassVar[int]
    HAS_CA_FIELD_NUMBER: _ClassVar[int]
    ROSTER_FIELD_NUMBER: _ClassVar[int]
    AUTHORITIES_FIELD_NUMBER: _ClassVar[int]
    IS_CUSTOM_FIELD_NUMBER: _ClassVar[int]
    token_hint: bytes
    name: str
    fingerprint: str
    issuer: str
    has_ca: bool
    roster: _containers.ScalarMap[str, str]
    authorities: _containers.RepeatedScalarFieldContainer[str]
    is_custom: bool
    def __init__(self, token_hint: _Optional[bytes] = ..., name: _Optional[str] = ..., fingerprint: _Optional[str] = ..., issuer: _Optional[str] = ..., has_ca: bool = ..., roster: _Optional[_Mapping[str, str]] = ..., authorities: _Optional[_Iterable[str]] = ..., is_custom: bool = ...) -> None: ...
