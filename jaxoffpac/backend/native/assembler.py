"""From LLVM's text on standard input to an object file on standard output.

It runs as a process of its own, since LLVM fails by aborting, and imports only llvmlite.
"""

import sys

from llvmlite import binding as llvm

# Up to this version llvmlite has typed pointers by default, and LLVM's older pass manager.
OLD_LLVM = 15


def target_machine(processor: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(processor, features, opt=2, jit=True)


def assemble(text: str, machine: llvm.TargetMachine, thorough: bool) -> bytes:
    old = llvm.llvm_version_info[0] <= OLD_LLVM
    opaque = llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True)) if old else None
    module = llvm.parse_assembly(text, opaque)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    if thorough:
        builder.getModulePassManager().run(module, builder)
    elif old:
        passes = llvm.create_module_pass_manager()  # pyright: ignore[reportAttributeAccessIssue]
        passes.add_sroa_pass()
        passes.add_instruction_combining_pass()
        passes.run(module)
    else:
        # The stack's variables go into registers, and the rest into the forms that LLVM expects.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.run(module, builder)
    module.verify()
    return machine.emit_object(module)


if __name__ == "__main__":
    processor, features, effort = sys.argv[1:]
    code = assemble(sys.stdin.read(), target_machine(processor, features), effort == "thorough")
    sys.stdout.buffer.write(code)
