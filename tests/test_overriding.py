import pytest

from qatkit.support.overriding import overridden


class Base:
    @classmethod
    def name(cls):
        return cls.__name__


class Child(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Child])
def test_an_own_or_inherited_attribute_is_restored_after_an_error(owner):
    before = dict(vars(owner))
    with pytest.raises(KeyError), overridden(owner, "name", staticmethod(lambda: "other")):
        assert Child.name() == "other"
        raise KeyError
    assert dict(vars(owner)) == before and Child.name() == "Child"


def test_an_attribute_that_does_not_exist_is_refused():
    with pytest.raises(AttributeError), overridden(Base, "renamed", 1):
        pass
