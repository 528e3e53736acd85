#!/usr/bin/env bash
# Records the traces and cost tables of plan.md that are missing, and can be interrupted at any time.
# Usage: run.sh FOLDER_OF_PROMPT_FILES SAMPLES [DRAFTER...], where a drafter is ngram, smollm2 or int4.
set -euo pipefail
prompts=$(realpath "$1") samples=$2
shift 2
cd "$(dirname "$0")"
declare -A drafters=([ngram]=ngram [smollm2]=HuggingFaceTB/SmolLM2-360M-Instruct [int4]=self:int4)

# A trace is recorded as plain text, which an interrupted run leaves behind, and is kept compressed.
record() {
    local name=$1 trace=$1.$2.jsonl
    shift 2
    if [ ! -e "$trace" ] && [ -e "$trace.gz" ]; then gunzip --keep "$trace.gz"; fi
    meridian record --flagfile=record.flags --drafter="${drafters[$name]}" --out="$trace" "$@" \
        --prompts="$prompts/math500.jsonl,$prompts/mbpp.jsonl,$prompts/gsm8k.jsonl,$prompts/mt-bench.jsonl"
    gzip --best --no-name --force "$trace"
}

[ $# -gt 0 ] || set -- ngram smollm2 int4
for name in "$@"; do
    if [ "$name" = ngram ]; then
        record ngram thinking --thinking --samples="$samples" --batch_size=24
        record ngram control --nothinking --batch_size=24
    else
        parts=$(mktemp -d)
        python responses.py "$parts"
        record "$name" replayed --responses="$parts/replayed.jsonl" --nostore_tokens --batch_size=12
        record "$name" others --responses="$parts/others.jsonl" --nostore_tokens --nodense --batch_size=24
        # SmolLM2's control has a dense table, which a resumed trace must keep.
        record "$name" control --responses=ngram.control.jsonl.gz --nostore_tokens --batch_size=16 \
            "$([ "$name" = smollm2 ] && echo --dense || echo --nodense)"
        rm -r "$parts"
    fi
    [ -e "$name.costs.toml" ] || meridian profile --target=HuggingFaceTB/SmolLM3-3B \
        --drafter="${drafters[$name]}" --depths=1,2,3,4 --contexts=512,2048 --out="$name.costs.toml"
done
