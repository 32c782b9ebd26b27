"""The request fields that OpenAI, Anthropic, SGLang, vLLM and llama.cpp document.

Only their values are recorded: any other field could be a credential. One list serves every
protocol, since the servers borrow each other's fields. Each is listed under its first user.
"""

_OPENAI = """
    access_programs audio background background_options best_of betas context_management
    conversation dimensions echo encoding_format frequency_penalty function_call functions image
    include input instructions logit_bias logprobs max_completion_tokens max_output_tokens
    max_tokens max_tool_calls messages metadata modalities model moderation multi_agent n
    parallel_tool_calls prediction presence_penalty previous_response_id prompt prompt_cache_key
    prompt_cache_options prompt_cache_retention reasoning reasoning_effort response_format
    safety_identifier seed service_tier stop storage_routing store stream stream_options suffix
    temperature text tool_choice tools top_logprobs top_p truncation user verbosity
    web_search_options
"""
_ANTHROPIC = """
    anthropic_beta anthropic_version billing_policy cache_control compaction container diagnostics
    fallback_credit_token fallbacks inference_geo mcp_servers output_config output_format resumption
    server_timeout_minutes speed stop_sequences system thinking thread top_k user_profile_id
    workspace_id
"""
_SGLANG = """
    audio_data beam_width bidir_prefix_len bootstrap_host bootstrap_pair_key bootstrap_port
    bootstrap_room cache_salt chat_template_kwargs continue_final_message conversation_id
    custom_labels custom_logit_processor custom_params data_parallel_rank decision_layout
    decode_tp_size disagg_prefill_dp_rank doc_split_options ebnf ebnf_full_assistant
    embed_override_token_id embed_overrides encoder_handoff encoder_urls external_trace_header
    extra_key http_worker_ipc ignore_eos image_data image_max_dynamic_patch images_config
    input_embeds input_ids json_schema kv_hints log_metrics logprob_start_len lora_id lora_path
    max_dynamic_patch max_new_tokens max_thinking_tokens min_dynamic_patch min_new_tokens min_p
    min_tokens mm_content_hashes mm_hashes mm_processor_kwargs mm_routing_labels
    multi_item_delimiter_indices need_wait_for_mm_inputs no_logs no_stop_trim num_items_assigned
    positional_embed_overrides priority received_time regex repetition_penalty request_id
    require_reasoning return_bytes return_cached_tokens_details return_entropy
    return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
    return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs return_flat_raw_top_logprobs_b64
    return_hidden_states return_indexer_topk return_input_ids_in_sglext return_logprob
    return_meta_info return_output_ids_in_sglext return_prompt_token_ids return_routed_experts
    return_sampling_mask return_spec_tokens_details return_text_in_logprobs return_token_ids rid
    routed_dp_rank routed_experts_start_len routing_key sampling_logprobs_mode sampling_params
    sampling_seed separate_reasoning session_id session_params skip_special_tokens
    spaces_between_special_tokens stop_regex stop_token_ids stream_interval stream_reasoning
    structural_tag task token_ids_logprob token_ids_logprob_rows token_indices_to_pool
    top_logprobs_num use_audio_in_video video_config video_data video_max_dynamic_patch watermark
"""
_VLLM = """
    add_generation_prompt add_special_tokens allowed_token_ids bad_words chat_template documents
    ec_transfer_params embed_dtype enable_response_messages endianness guided_choice
    guided_decoding_backend guided_grammar guided_json guided_regex guided_whitespace_pattern
    include_reasoning include_stop_str_in_output kv_transfer_params length_penalty logits_processors
    logprob_token_ids media_io_kwargs mm_payload normalize padding previous_input_messages
    prompt_embeds prompt_logprobs repetition_detection return_mm_kwargs return_prompt_text
    return_token_offsets return_tokens_as_token_ids return_weight_versions
    routed_experts_prompt_start structured_outputs thinking_token_budget truncate_prompt_tokens
    truncation_side use_activation use_beam_search vllm_xargs watermarking
"""
_LLAMA_CPP = """
    adaptive_decay adaptive_target backend_sampling cache_prompt chat_parser dry_allowed_length
    dry_base dry_multiplier dry_penalty_last_n dry_sequence_breakers dynatemp_exponent
    dynatemp_range embd_normalize generation_prompt grammar grammar_lazy grammar_triggers id_slot
    lora min_keep mirostat mirostat_eta mirostat_tau n_cache_reuse n_cmpl n_discard n_indent n_keep
    n_predict n_probs parse_tool_calls post_sampling_probs preserved_tokens reasoning_budget_end_tag
    reasoning_budget_message reasoning_budget_start_tag reasoning_budget_tokens reasoning_control
    reasoning_format reasoning_in_content repeat_last_n repeat_penalty response_fields
    return_progress return_tokens samplers speculative.n_max speculative.n_min speculative.p_min
    speculative.types t_max_predict_ms t_max_prompt_ms thinking_budget_tokens thinking_forced_open
    timings_per_token top_n_sigma typical_p verbose xtc_probability xtc_threshold
"""

DOCUMENTED = frozenset((_OPENAI + _ANTHROPIC + _SGLANG + _VLLM + _LLAMA_CPP).split())
