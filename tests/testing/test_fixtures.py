def test_another_project_gets_the_fixture_with_no_set_up(pytester):
    pytester.makepyfile(
        "def test_it(pdserve_deployment): assert pdserve_deployment.status().pairs[0].ok"
    )
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)
