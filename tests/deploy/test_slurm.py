def test_the_other_processes_of_a_job_are_not_taken_for_the_learners_ranks(pipeline):
    pipeline.env |= {"PMI_SIZE": "3", "OMPI_COMM_WORLD_SIZE": "3", "MV2_COMM_WORLD_SIZE": "3"}
    assert pipeline.learner().wait_for_event("model loaded")["ranks"] == 1
