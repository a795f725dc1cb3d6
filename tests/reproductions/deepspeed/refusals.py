"""What the adapter refuses, asked of the library itself.

Shows on 2 ranks: a loss scale under bf16: 2 validation errors for DeepSpeedBF16Config
Shows on 2 ranks: masters in fp16: Master weights feature requires ZeRO-3 Offload
Shows on 2 ranks: the gathered state is in torch.bfloat16
"""

from _setup import BF16, Gain, engine_for

for what, config in {
    "a loss scale under bf16": {"bf16": {"loss_scale": 0, "initial_scale_power": 4}},
    "masters in fp16": {"fp16": {"fp16_master_weights_and_grads": True}},
}.items():
    try:
        engine_for(Gain(), **{name: {"enabled": True, **more} for name, more in config.items()})
    except (AssertionError, ValueError) as error:
        print(f"{what}: {error}")

if state := engine_for(Gain(), **BF16)._zero3_consolidated_16bit_state_dict():
    print(f"the gathered state is in {state['w'].dtype}")
