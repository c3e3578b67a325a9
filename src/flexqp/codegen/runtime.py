"""The functions of Numba's runtime that compiled code calls, as LLVM IR on the heap of an exported workspace.

A workspace serves one thread at a time, so the reference counts are not atomic.
"""

from typing import Any

from flexqp.codegen import heap

GET_HEAP = "flexqp.get_heap"  # A placeholder for the parameter that `linking` adds to every function.
RUNTIME_ENTRIES: tuple[Any, ...] = (heap.allocate_block, heap.free_block)
REPLACED_FUNCTIONS = ("NRT_incref", "NRT_decref")
ARRAY_TYPES = "ptr, ptr, i64, i64, ptr, i64, i64"  # How Numba passes a vector.


def get_entry_symbol(entry: Any) -> str:
    return f"flexqp.entry.{entry.py_func.__module__}.{entry.py_func.__name__}"


def format_array(data: str, size: str | int, item_size: int = 8) -> str:
    """Return the IR arguments for a vector without a reference count."""
    return f"ptr null, ptr null, i64 {size}, i64 {item_size}, ptr {data}, i64 {size}, i64 {item_size}"


def generate_runtime() -> str:
    allocate, free = map(get_entry_symbol, RUNTIME_ENTRIES)
    heap_array = format_array("%words", 0)  # These two entries do not read its size.
    return f"""
declare ptr @{GET_HEAP}()
declare i32 @{allocate}(ptr, ptr, {ARRAY_TYPES}, i64)
declare i32 @{free}(ptr, ptr, {ARRAY_TYPES}, i64)

define ptr @NRT_MemInfo_alloc_dtor(i64 %byte_count, ptr %destructor) noinline {{
  %result = alloca i64
  %exception = alloca ptr
  %words = call ptr @{GET_HEAP}()
  %status = call i32 @{allocate}(ptr %result, ptr %exception, {heap_array}, i64 %byte_count)
  %index = load i64, ptr %result
  %is_exhausted = icmp eq i64 %index, 0
  br i1 %is_exhausted, label %exhausted, label %allocated
exhausted:
  ret ptr null
allocated:
  %block = getelementptr i64, ptr %words, i64 %index
  %destructor_field = getelementptr i64, ptr %block, i64 {heap.DESTRUCTOR}
  %data_field = getelementptr i64, ptr %block, i64 {heap.DATA}
  %data = getelementptr i64, ptr %block, i64 {heap.HEADER_WORD_COUNT}
  store i64 1, ptr %block
  store ptr %destructor, ptr %destructor_field
  store ptr %data, ptr %data_field
  ret ptr %block
}}

define ptr @NRT_MemInfo_alloc_aligned(i64 %byte_count, i32 %alignment) {{
  %block = tail call ptr @NRT_MemInfo_alloc_dtor(i64 %byte_count, ptr null)
  ret ptr %block
}}

define void @NRT_incref(ptr %block) {{
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %done, label %increment
increment:
  %count = load i64, ptr %block
  %new_count = add i64 %count, 1
  store i64 %new_count, ptr %block
  br label %done
done:
  ret void
}}

define void @NRT_decref(ptr %block) {{
  %result = alloca i64
  %exception = alloca ptr
  %is_null = icmp eq ptr %block, null
  br i1 %is_null, label %done, label %decrement
decrement:
  %count = load i64, ptr %block
  %new_count = sub i64 %count, 1
  store i64 %new_count, ptr %block
  %is_referenced = icmp ne i64 %new_count, 0
  br i1 %is_referenced, label %done, label %release
release:
  %destructor_field = getelementptr i64, ptr %block, i64 {heap.DESTRUCTOR}
  %destructor = load ptr, ptr %destructor_field
  %is_array = icmp eq ptr %destructor, null
  br i1 %is_array, label %free, label %destroy
destroy:
  %data = getelementptr i64, ptr %block, i64 {heap.HEADER_WORD_COUNT}
  call void %destructor(ptr %data, i64 0, ptr null)
  br label %free
free:
  %words = call ptr @{GET_HEAP}()
  %start = ptrtoint ptr %words to i64
  %address = ptrtoint ptr %block to i64
  %offset = sub i64 %address, %start
  %index = lshr i64 %offset, 3
  %status = call i32 @{free}(ptr %result, ptr %exception, {heap_array}, i64 %index)
  br label %done
done:
  ret void
}}
"""
